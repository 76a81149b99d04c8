"""The checks that `test_ranks.py` runs on every rank: `torchrun on_ranks.py FOLDER LAST_CHECK`."""

import contextlib
import errno
import functools
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import main_process_only, run_on_main

import lowmem_ckpt
from lowmem_ckpt import CheckpointError, DamagedCheckpointError
from tests.storage_calls import injecting, is_of_tensors
from tests.support import flip_bit, record_start

CHECKS = {}
# After one of these, the ranks are out of step for good.
LAST_CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def last_check(function):
    LAST_CHECKS[function.__name__] = function
    return function


def fail(*_):
    raise OSError(errno.ENOSPC, "no room for this")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save_part(_, path):
    path.with_name(f"part-{dist.get_rank()}.txt").write_text("mine")
    if dist.get_rank() == 0:
        path.write_text("all")


class Job:
    def __init__(self, root, kind=lowmem_ckpt.Checkpointer):
        self.root, self.model = root, torch.nn.Linear(2, 2)
        self.checkpointer = kind(
            root, {"model": self.model, "parts": None}, {"parts": lambda *_: None}
        )

    def save(self, step, hook=save_part, name=None, **meta):
        self.model.weight.data.fill_(step)
        self.checkpointer.custom_save_hooks["parts"] = hook
        return self.checkpointer.save_checkpoint({"step": step, **meta}, name=name)

    def resume(self):
        step = self.checkpointer.recover_if_possible().meta["step"]
        assert self.model.weight.unique().tolist() == [step]
        return step

    def names(self):
        """What the folder holds once all ranks have got here."""
        dist.barrier()
        names = sorted(os.listdir(self.root))
        dist.barrier()
        return names

    def damage(self, name, edit):
        if dist.get_rank() == 0:
            edit(self.root / f"CKPT+{name}" / "model.ckpt")
        dist.barrier()


@contextlib.contextmanager
def raises_everywhere(rank, kind=OSError, match="no room for this"):
    """`rank` gets the error itself, and the others are told who had which."""
    if dist.get_rank() != rank:
        kind, match = CheckpointError, f"Rank {rank} failed with {kind.__name__}.*{match}"
    with pytest.raises(kind, match=match):
        yield


@contextlib.contextmanager
def failing_save(root, *args, **kwargs):
    job = Job(root)
    job.save(1, name="kept")
    with raises_everywhere(*args, **kwargs):
        yield job
    assert (job.names(), job.resume()) == (["CKPT+kept"], 1)
    job.save(3, name="kept")
    assert (job.names(), job.resume()) == (["CKPT+kept"], 3)


@check
def one_checkpoint_is_published_after_all_hooks(root):
    def slow(obj, path):
        if dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(0.5)
        assert not list(root.glob("CKPT*"))
        save_part(obj, path)

    job = Job(root)
    saved = job.save(1, slow)
    (listed,) = job.checkpointer.list_checkpoints()
    assert saved == (listed if dist.get_rank() == 0 else None)
    parts = sorted(path.name for path in listed.path.glob("part-*"))
    assert parts == [f"part-{rank}.txt" for rank in range(dist.get_world_size())]
    assert (job.names(), job.resume()) == ([listed.path.name], 1)


@check
def pruning_has_finished_on_return(root):
    job = Job(root)
    job.save(1)
    job.checkpointer.save_and_keep_only({"step": 2})
    assert [c.meta["step"] for c in job.checkpointer.list_checkpoints()] == [2]
    assert len(job.names()) == 1


@check
def hook_uses_collectives(root):
    def hook(_, path):
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        run_on_main(path.write_text, args=[str(total.item())])
        assert main_process_only(dist.get_rank)() == 0

    job = Job(root)
    job.save(1, hook)
    text = job.checkpointer.find_checkpoint().paramfiles["parts"].read_text()
    assert int(text) == sum(range(dist.get_world_size() + 1))


@check
def saving_and_loading_inside_run_on_main(root):
    job = Job(root)
    run_on_main(job.save, args=[1])
    run_on_main(job.checkpointer.save_and_keep_only, args=[{"step": 1, "is_second": True}])
    assert run_on_main(job.resume) == 1
    assert len(job.names()) == 1 and job.checkpointer.find_checkpoint().meta["is_second"]


@check
def default_hook_fails(root):
    with (
        failing_save(root, 0) as job,
        injecting(lambda c, perform: fail() if is_of_tensors(c) else perform(), "write"),
    ):
        job.save(2)


@check
def registered_main_only_hook_fails(root):
    @checkpoints.register_checkpoint_hooks
    class Registered:
        save = checkpoints.mark_as_saver(lambda self, path: fail())
        load = checkpoints.mark_as_loader(lambda self, path, end_of_epoch: None)

    with (
        failing_save(root, 0) as job,
        mock.patch.dict(job.checkpointer.recoverables, registered=Registered()),
    ):
        job.save(2)


@check
def torch_save_fails_in_a_custom_hook(root):
    for torch_save in (checkpoints.torch_save, lowmem_ckpt.torch_save):
        with failing_save(root, 0) as job:
            job.save(2, lambda _, path, save=torch_save: save(mock.Mock(state_dict=fail), path))


@check
def run_on_main_fails_in_a_custom_hook(root):
    with failing_save(root, 0) as job:
        job.save(2, lambda *_: run_on_main(fail))


@check
def custom_hook_wraps_a_main_only_failure(root):
    def hook(*_):
        try:
            run_on_main(fail)
        except OSError as error:
            raise RuntimeError("could not export") from error

    with failing_save(root, 0, RuntimeError, "could not export") as job:
        job.save(2, hook)


@check
def save_fails_while_an_earlier_error_is_handled(root):
    try:
        if dist.get_rank() == 0:
            main_process_only(fail)()
        fail()
    except OSError:
        with failing_save(root, 0) as job:
            job.save(2, fail if dist.get_rank() == 0 else save_part)


@check
def custom_hook_fails_on_rank_1(root):
    with failing_save(root, 1) as job:
        job.save(2, fail if dist.get_rank() == 1 else save_part)


@check
def custom_hook_fails_on_all_ranks(root):
    with failing_save(root, dist.get_rank()) as job:
        job.save(2, fail)


@check
def one_rank_is_interrupted(root):
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    for rank in (0, 1):
        with failing_save(root, rank, KeyboardInterrupt, "$") as job:
            job.save(2, interrupt if dist.get_rank() == rank else save_part)


@check
def publishing_fails(root):
    with failing_save(root, 0) as job, injecting(fail, "rename"):
        job.save(2, name="kept")


@check
def pruning_fails(root):
    with failing_save(root, 0) as job, injecting(fail, "rename"):
        job.checkpointer.delete_checkpoints(num_to_keep=0)


@check
def meta_is_bad(root):
    with failing_save(root, 0, ValueError, "meta") as job:
        job.save(2, unixtime="yesterday")


@check
def all_fall_back_past_a_torn_checkpoint(root):
    job = Job(root)
    job.save(1)
    job.save(2, name="torn")
    job.damage("torn", lambda path: os.truncate(path, 100))
    with pytest.warns(UserWarning, match="cut short"):
        assert gathered(job.resume()) == [1] * dist.get_world_size()


@check
def bad_checksum_is_raised_and_a_restart_skips_it(root):
    class InStep(lowmem_ckpt.Checkpointer):
        def load_checkpoint(self, checkpoint):
            dist.barrier()  # All have chosen before any has recorded the damage.
            super().load_checkpoint(checkpoint)

    job = Job(root, InStep)
    job.save(1)
    job.save(2, name="bad")
    job.damage("bad", lambda path: flip_bit(path, record_start(path, "data/0")))
    with pytest.raises(DamagedCheckpointError, match="A restart will skip it"):
        job.resume()
    dist.barrier()
    assert (root / "CKPT+bad" / "DAMAGED.json").exists()
    with pytest.warns(UserWarning, match="checksum"):
        assert gathered(Job(root).resume()) == [1] * dist.get_world_size()


def in_background(root):
    return Job(root, functools.partial(lowmem_ckpt.Checkpointer, background=True))


@contextlib.contextmanager
def writing_through(replacement):
    """Only streamed files are written this way."""
    with injecting(lambda c, write: replacement(write) if is_of_tensors(c) else write(), "write"):
        yield


@check
def no_rank_loads_before_a_background_save_is_published(root):
    job = in_background(root)
    with writing_through(lambda write, *args: time.sleep(0.1) or write(*args)):
        for step in (1, 2):
            job.save(step)
            job.model.weight.data.fill_(-1)
            assert job.resume() == step
        job.checkpointer.save_and_keep_only({"step": 2, "last": True})
        (kept,) = job.checkpointer.list_checkpoints()
    assert kept.meta["last"] and job.names() == [kept.path.name]


@check
def a_background_failure_reaches_every_rank(root):
    job = in_background(root)
    for waits in (job.checkpointer.wait, lambda: job.save(3)):
        with writing_through(fail):
            job.save(1)
            with pytest.raises(CheckpointError if dist.get_rank() else OSError, match="no room"):
                waits()
    job.save(2)
    assert job.resume() == 2 and len(job.names()) == 1


@check
def a_background_save_by_one_rank_alone_is_done_when_it_returns(root):
    job = in_background(root)
    with writing_through(lambda write, *args: time.sleep(0.1) or write(*args)):
        run_on_main(job.save, args=[1])
        assert job.resume() == 1


def fails_before_a_collective(root, rank, hook):
    """The others wait inside the hook until `rank` has left, which nothing may hold up."""
    job = Job(root)
    with pytest.raises(OSError if dist.get_rank() == rank else RuntimeError):
        job.save(1, hook)
    assert not list(root.glob("CKPT*"))
    assert dist.get_rank() != 0 or not os.listdir(root)


@last_check
def rank_1_fails_before_a_collective_of_the_hook(root):
    fails_before_a_collective(root, 1, lambda *_: fail() if dist.get_rank() == 1 else gathered(0))


@last_check
def rank_0_fails_in_the_first_of_two_main_only_calls(root):
    fails_before_a_collective(root, 0, lambda *_: [run_on_main(fail) for _ in range(2)])


def main(folder, last):
    dist.init_process_group("gloo")
    for name, function in {**CHECKS, last: LAST_CHECKS[last]}.items():
        dist.barrier()
        function(Path(folder, name))
        Path(folder, f"{name}.passed-on-{dist.get_rank()}").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
