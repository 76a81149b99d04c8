"""Large files, shards and a Brain's checkpoints."""

import json
import sys
from pathlib import Path

import pytest
import torch
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from tests.cli.commands import Run, call, flip_weight
from tests.support import MIB, Buffers, assert_same, run_python, save, save_own
from tests.test_memory import extra_memory
from tests.torch_versions import needs_torch

SIZE = 80 * MIB


def measure_all(folder):
    """Runs in a process of its own, where freed memory goes straight back to the system."""
    import lowmem_ckpt.tools.average
    import lowmem_ckpt.tools.diff

    model = Buffers(
        weight=torch.ones(SIZE // 2, dtype=torch.bfloat16),
        turned=torch.ones(2048, 2048).T,
        **{f"b{n}": torch.ones(n).half() for n in range(500)},
    )
    saved = [save(folder, model=model), save_own(folder, model=model)]
    average = "average", folder, "--latest", 2, "-o"
    actions = {
        "verify": lambda: call("verify", folder),
        "diff": lambda: call("diff", *(checkpoint.path for checkpoint in saved)),
        "file": lambda: call(*average, folder / "mean.safetensors"),
        "checkpoint": lambda: call(*average, folder),
        "function": lambda: lowmem_ckpt.average_checkpoints(saved * 3, "model"),
    }
    print(json.dumps({name: extra_memory(action) for name, action in actions.items()}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_files(tmp_path):
    output = run_python(
        "-m", "tests.cli.test_large_inputs", tmp_path, MALLOC_MMAP_THRESHOLD_="131072"
    )
    figures = json.loads(output.splitlines()[-1])
    figures["function"] -= SIZE + 16 * MIB
    assert figures["function"] > 0 and max(figures.values()) < 64 * MIB, figures


@pytest.mark.filterwarnings("ignore")
@needs_torch("2.3", "a `dcp.save` for one process")
def test_folders_of_plain_dcp(tmp_path):
    import torch.distributed.checkpoint as dcp  # Slow, and of no use to `measure_all`.

    run = Run(tmp_path, "plain", losses=[1, 2])
    for number, state in enumerate(run.states):
        run.file(number).unlink()
        dcp.save(state, checkpoint_id=run.file(number))
    (part,) = call("show", run.file(0), "--json").json["recoverables"]
    assert (part["format"], part["tensor_count"]) == ("sharded", len(run.states[0]))
    call("verify", tmp_path)
    torch.save(run.states[0], whole := tmp_path / "whole.pt")
    assert call("diff", run.file(0), whole, "--json").json["totals"][0]["moved"] == 0
    moved = [call("diff", a, run.file(1), "--json").json["moved"] for a in (run.file(0), whole)]
    assert moved[0] and [row["distance"] for row in moved[0]] == [r["distance"] for r in moved[1]]
    call("average", tmp_path, "--latest", 2, "-o", tmp_path / "mean.pt")
    expected = {k: ((v + run.states[1][k]) / 2).to(v.dtype) for k, v in run.states[0].items()}
    assert_same(torch.load(tmp_path / "mean.pt"), expected)
    call("prune", tmp_path, "--strip", "model", "--apply")
    assert sorted(p.name for p in run.saved[0].path.iterdir()) == [
        *("CKPT.yaml", "MANIFEST.json", "counter.ckpt", "optimizer.ckpt")
    ]
    flip_weight(shard := run.file(1) / "__0_0.distcp", run.states[1]["0.0.weight"])
    assert f"{shard} is damaged" in call("verify", tmp_path, status=1).out


class Regression(lowmem_ckpt.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.checkpointer.save_checkpoint({"loss": stage_loss})


def test_a_brain_goes_on_as_if_no_command_had_run(tmp_path):
    def fit(folder, epochs):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        counter = EpochCounter(epochs)
        checkpointer = lowmem_ckpt.Checkpointer(folder, {"model": model, "counter": counter})
        brain = Regression({"model": model}, torch.optim.Adam, {}, {"device": "cpu"}, checkpointer)
        brain.fit(counter, torch.utils.data.DataLoader([(torch.ones(4),)] * 3), progressbar=False)
        return model.state_dict()

    fit(folder := tmp_path / "save", 3)
    call("average", folder, "--latest", 2, "-o", folder)
    call("prune", folder, "--latest", 2, "--strip", "optimizer", "--apply")
    assert_same(fit(folder, 4), fit(tmp_path / "straight", 4))
    record = max(folder.glob("CKPT+2*/RESUME.pt"))
    record.write_bytes(record.read_bytes()[:-30])
    assert f"{record} is damaged" in call("verify", folder, status=1).out


if __name__ == "__main__":
    measure_all(Path(sys.argv[1]))
