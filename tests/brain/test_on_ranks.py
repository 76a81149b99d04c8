"""`Brain` on two processes. Each check runs on both."""

import shutil
import zipfile

import pytest
import speechbrain as sb
import torch.distributed as dist
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.utils.distributed import run_on_main
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowmem_ckpt
from tests.brain.runs import (
    Background,
    Job,
    Periodic,
    PlainBrain,
    Samples,
    assert_exact_from_everywhere,
    kill,
    rank,
    terminate,
)
from tests.sharded.ranks import on_ranks
from tests.support import assert_same, flip_bit, record_start


class Shared(Job):
    """Three batches for each rank."""

    def data(self):
        return Samples(12, is_noisy=True), {"batch_size": 2, "shuffle": True}


def terminate_rank_1():
    if rank() == 1:
        terminate()


def signalled_at_every_batch(folder):
    assert_exact_from_everywhere(Shared, folder, terminate_rank_1)


def killed_between_periodic_saves(folder):
    assert_exact_from_everywhere(Periodic, folder, kill, every=3)


def with_dynamic_batches_accumulation_and_background_saves(folder):
    class Dynamic(Job):
        run_opts = {"grad_accumulation_factor": 2}  # noqa: RUF012

        def data(self):
            data, lengths = Samples(16), [1, 2] * 8
            plan = DynamicBatchSampler(data, 6, bucket_boundaries=[3], lengths_list=lengths)
            return data, {"batch_sampler": plan}

    assert_exact_from_everywhere(Dynamic, folder, checkpointer=Background, every=4)


def with_unequal_validation_sets(folder):
    class Unequal(Shared):
        def valid_data(self):
            return Samples(2 + 6 * rank()), {"batch_size": 2}

    expected = Unequal(folder / "whole").fit().outcome()
    # Rank 0 has finished its one batch by then.
    first = Unequal(folder / "save", at=7, action=terminate_rank_1).preempted()
    assert first.ticks.count("VALID") == 1 + 2 * rank()
    assert_same(Unequal(folder / "save", seed=1).fit().outcome(), expected)

    # Only rank 1 gets as far as the limit.
    Unequal.run_opts = {"debug": True, "debug_persistently": True, "debug_batches": 2}
    assert Unequal(folder / "debug").fit().ticks.count("VALID") == 2 + 2 * rank()


def with_sharded_state(folder):
    class Sharded(Shared):
        def fit(self):
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
            return super().fit()

        def outcome(self):
            return [p.to_local() for p in self.model.parameters()], super().outcome()[2:]

    expected = Sharded(folder / "whole").fit().outcome()
    for at in (5, 9):
        Sharded(folder / str(at), at=at, action=terminate_rank_1).preempted()
        assert_same(Sharded(folder / str(at), seed=1).fit().outcome(), expected)


def damage_that_one_rank_sees(folder):
    expected = Shared(folder / "whole").fit().outcome()
    path = Shared(folder / "save", at=9).preempted().checkpointer.find_checkpoint().path
    dist.barrier()
    if rank() == 0:
        # The last tensor is rank 1's, and rank 0 never reads it.
        with zipfile.ZipFile(path / "RESUME.pt") as archive:
            last = [name for name in archive.namelist() if "/data/" in name][-1]
        flip_bit(path / "RESUME.pt", record_start(path / "RESUME.pt", last))
    dist.barrier()
    with pytest.warns(UserWarning, match="RESUME.pt is damaged"):
        job = Shared(folder / "save", seed=1).fit()
    assert job.ticks.count("TRAIN") == 3
    assert_same(job.outcome(), expected)


def a_hook_that_fails_on_one_rank(folder):
    Shared(folder, at=9).preempted()
    job = Shared(folder)
    job.checkpointer.custom_load_hooks["counter"] = lambda *_: 1 / (1 - rank())
    with pytest.raises(ZeroDivisionError if rank() else lowmem_ckpt.CheckpointError, match="zero"):
        job.fit()


class Keeping(Shared):
    def end_stage(self, brain, stage, loss, epoch):
        if stage == sb.Stage.VALID:
            self.checkpointer.save_checkpoint({"epoch": epoch})


def evaluation_falls_back_together(folder):
    job = Keeping(folder).fit()
    path = job.checkpointer.find_checkpoint().paramfiles["model"]
    dist.barrier()
    if rank() == 0:
        flip_bit(path, record_start(path, "data/0"))
    dist.barrier()
    with pytest.warns(UserWarning, match="model.ckpt is damaged"):
        job.brain.evaluate(Samples(2), max_key="epoch", test_loader_kwargs={})
    assert job.counter.current == 1


def evaluation_on_one_rank_waits_for_no_other(folder):
    job = Keeping(folder).fit()
    job.brain.modules["model"] = job.model
    run_on_main(job.brain.evaluate, [Samples(2)], {"min_key": "epoch", "test_loader_kwargs": {}})
    assert job.counter.current == (1 if rank() == 0 else 2)


@pytest.mark.parametrize(
    "check",
    [
        signalled_at_every_batch,
        killed_between_periodic_saves,
        with_dynamic_batches_accumulation_and_background_saves,
        with_unequal_validation_sets,
        with_sharded_state,
        damage_that_one_rank_sees,
        a_hook_that_fails_on_one_rank,
        evaluation_falls_back_together,
        evaluation_on_one_rank_waits_for_no_other,
    ],
)
def test_on_two_ranks(tmp_path, check):
    on_ranks(2, check, tmp_path)


def disagree_on_the_newest(root):
    expected = Shared(root / "whole", PlainBrain).fit().outcome()
    for loser in (0, 1):
        for loss in ("missing", "damaged"):
            disk = root / f"{loser}-{loss}-node-{rank()}"
            newest = Shared(disk, at=9).preempted().checkpointer.find_checkpoint().path
            assert (disk / "PREEMPTED").exists()
            if rank() == loser and loss == "missing":
                shutil.rmtree(newest)
            elif rank() == loser:
                flip_bit(newest / "model.ckpt", record_start(newest / "model.ckpt", "data/0"))
            cause = f"Rank {loser} has no whole copy" if loss == "missing" else "is damaged"
            with pytest.warns(UserWarning, match=cause):
                job = Shared(disk, seed=1).fit()
            assert job.ticks.count("TRAIN") == 3
            assert_same(job.outcome(), expected)

    # A node with an empty disk is no reason to start from scratch.
    with pytest.raises(lowmem_ckpt.CheckpointError, match="none that all ranks have"):
        Shared(disk if rank() == 0 else root / "empty").fit()


def test_nodes_resume_from_the_newest_that_all_have(tmp_path):
    on_ranks(2, disagree_on_the_newest, tmp_path, per_node=1)


def preempt_in_epoch_2(folder):
    assert Shared(folder, at=9 if dist.is_initialized() else 12).preempted().brain.step == 2


def restart_epoch_2(folder):
    with pytest.warns(UserWarning, match=r"saved on . rank.*Epoch 2 restarts"):
        return Shared(folder).fit().ticks.count("TRAIN")


def test_another_number_of_ranks_restarts_the_epoch(tmp_path):
    on_ranks(2, preempt_in_epoch_2, tmp_path / "from two")
    assert restart_epoch_2(tmp_path / "from two") == 6
    preempt_in_epoch_2(tmp_path / "from one")
    assert on_ranks(2, restart_epoch_2, tmp_path / "from one") == [3, 3]
