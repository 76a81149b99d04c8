"""Train a transformer with FSDP2, on GPUs if there are any and otherwise on the CPU.

    torchrun --standalone --nproc-per-node=2 --max-restarts=3 train.py hparams.yaml

The same command resumes an interrupted run, also with another number of ranks. Plain `python`
resumes it unsharded.
"""

import sys
import uuid
from time import sleep
from typing import Any

import speechbrain as sb
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.dataio.dataset import DynamicItemDataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowmem_ckpt


class MelodyBrain(lowmem_ckpt.Brain):
    def compute_forward(self, batch: PaddedBatch, stage: sb.Stage) -> torch.Tensor:
        features = self.modules.compute_features(batch.to(self.device).sig.data)
        frames = self.modules.model(F.layer_norm(features, features.shape[1:]))
        return F.adaptive_avg_pool1d(frames.transpose(1, 2), self.hparams.notes_per_melody)

    def compute_objectives(
        self, logits: torch.Tensor, batch: PaddedBatch, stage: sb.Stage
    ) -> torch.Tensor:
        return F.cross_entropy(logits, batch.notes.data)

    def on_stage_end(self, stage: sb.Stage, stage_loss: float, epoch: int | None = None) -> None:
        if stage == sb.Stage.TRAIN:
            self.train_loss = stage_loss
            return
        self.hparams.train_logger.log_stats(
            {"epoch": epoch}, {"loss": self.train_loss}, {"loss": stage_loss}
        )
        # Every rank calls this, and writes its own shards.
        self.checkpointer.save_and_keep_only(
            meta={"epoch": epoch, "loss": stage_loss}, min_keys=["loss"]
        )


def generate_melodies(count: int, hparams: dict[str, Any]) -> DynamicItemDataset:
    time = torch.arange(0, hparams["note_seconds"], 1 / hparams["sample_rate"])
    tones = torch.sin(2 * torch.pi * torch.tensor(hparams["pitches"])[:, None] * time)
    melodies = {}
    for index in range(count):
        notes = torch.randint(len(tones), (hparams["notes_per_melody"],))
        clean = tones[notes].flatten()
        noise = hparams["noise_level"] * torch.randn_like(clean)
        melodies[f"melody-{index}"] = {"sig": clean + noise, "notes": notes}
    return DynamicItemDataset(melodies, output_keys=["sig", "notes"])


def join_ranks(device: torch.device) -> None:
    """Like `sb.utils.distributed.ddp_init_group`, but it also works after a restart."""
    store, rank, count = next(dist.rendezvous("env://"))
    # torchrun keeps its store, where the addresses of the workers that died are still listed.
    store = dist.PrefixStore(name_attempt(store, rank, count), store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)


def name_attempt(store: dist.Store, rank: int, count: int) -> str:
    """Agree on a new name. torchrun's count of restarts will not do: it differs between nodes."""
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"question/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"told/{name}", 1)
        return name
    # A question may still be that of a dead worker, so answer until all have heard.
    while store.add(f"told/{own}", 0) < count - 1:
        for question in store.multi_get([f"question/{other}" for other in range(1, count)]):
            store.set(f"answer/{question.decode()}", own)
        sleep(0.05)
    return own


def shard(hparams: dict[str, Any], device: torch.device) -> None:
    """Only one layer at a time is then gathered. This comes before the optimizer is made."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in hparams["encoder"].layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(hparams["model"], mesh=mesh)


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    device = torch.device(run_opts["device"] or sb.utils.distributed.infer_device())
    if dist.is_torchelastic_launched():
        join_ranks(device)
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(
        hparams["output_folder"], hparams_file, overrides, save_env_desc=False
    )
    if dist.is_initialized():
        shard(hparams, device)

    train_set, valid_set = (
        generate_melodies(hparams["melodies_per_split"][split], hparams)
        for split in ("train", "valid")
    )
    brain = MelodyBrain(
        hparams["modules"], hparams["opt_class"], hparams, run_opts, hparams["checkpointer"]
    )
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs={"batch_size": hparams["batch_size"], "shuffle": True},
        valid_loader_kwargs={"batch_size": hparams["batch_size"]},
    )
    if dist.is_initialized():
        dist.destroy_process_group()
