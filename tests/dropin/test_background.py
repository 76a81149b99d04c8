"""`background=True`."""

import errno
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

import lowmem_ckpt
from lowmem_ckpt import Checkpointer
from tests.crashes.processes import die, exit_code, running
from tests.storage_calls import injecting, is_of_tensors
from tests.support import (
    MIB,
    Buffers,
    assert_same,
    load_plainly,
    run_python,
    snapshot,
    train,
    trained,
)
from tests.test_threads import no_threads

pytestmark = pytest.mark.filterwarnings("ignore:SpeechBrain's own averaging")


class Disk:
    """Stops other threads at their first write, until it is told to go on or to fail."""

    def __init__(self):
        self.is_open, self.is_full = threading.Event(), False

    def write(self, call, perform):
        if is_of_tensors(call) and threading.current_thread() is not threading.main_thread():
            assert self.is_open.wait(60)
            if self.is_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return perform()

    def open_soon(self):
        threading.Timer(0.05, self.is_open.set).start()


@pytest.fixture
def disk():
    disk = Disk()
    with injecting(disk.write, "write"):
        yield disk
        disk.is_open.set()


@pytest.fixture
def checkpointer(tmp_path, disk):
    model, optimizer = trained()
    checkpointer = Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, background=True)
    yield checkpointer
    disk.is_open.set()
    checkpointer.wait()


def on_disk(folder):
    return sorted(c.meta.get("n") for c in PlainCheckpointer(folder).list_checkpoints())


@pytest.mark.parametrize("options", [{}, {"format": "safetensors"}, {"frozen": "link"}])
def test_it_holds_the_values_of_the_moment_of_its_call(tmp_path, disk, options):
    model, optimizer = trained()
    objects = {"model": model, "optimizer": optimizer, "again": model}
    checkpointer = Checkpointer(tmp_path, objects, background=True, **options)
    expected, meta = [snapshot(model), snapshot(optimizer)], {"n": [1]}
    returned = checkpointer.save_checkpoint(meta)
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = meta["n"][0] = 5
    assert on_disk(tmp_path) == []
    disk.is_open.set()
    checkpointer.wait()
    assert os.listdir(tmp_path) == [returned.path.name] and on_disk(tmp_path) == [[1]]
    if "format" not in options:
        load_plainly(tmp_path, **objects)
        assert_same([model.state_dict(), optimizer.state_dict()], expected)
    assert checkpointer.recover_if_possible() == returned
    assert_same([model.state_dict(), optimizer.state_dict()], expected)


WAITERS = {
    "wait": lambda c, saved: c.wait(),
    "save": lambda c, saved: c.save_checkpoint({"n": 1}),
    "list": lambda c, saved: c.list_checkpoints(),
    "find": lambda c, saved: c.find_checkpoint(),
    "delete": lambda c, saved: c.delete_checkpoints(),
    "recover": lambda c, saved: c.recover_if_possible(),
    "load": lambda c, saved: c.load_checkpoint(saved),
    "another": lambda c, saved: Checkpointer(c.checkpoints_dir).list_checkpoints(),
    "average": lambda c, saved: lowmem_ckpt.average_checkpoints([saved], "model"),
    "load_model": lambda c, saved: lowmem_ckpt.load_model(trained()[0], saved.paramfiles["model"]),
    "recovery": lambda c, saved: lowmem_ckpt.torch_recovery(
        trained()[0], saved.paramfiles["model"], True
    ),
    "collect": lambda c, saved: lowmem_ckpt.Pretrainer(None, c.recoverables).collect_files(
        str(saved.path)
    ),
}


@pytest.mark.parametrize("waiter", WAITERS.values(), ids=WAITERS)
def test_who_waits(checkpointer, disk, waiter):
    saved = checkpointer.save_checkpoint({"n": 0})
    disk.open_soon()
    waiter(checkpointer, saved)
    assert (saved.path / "model.ckpt").exists()


@pytest.mark.parametrize("waiter", WAITERS.values(), ids=WAITERS)
def test_a_failure_is_raised_once_and_costs_nothing(checkpointer, disk, tmp_path, waiter):
    disk.is_open.set()
    saved = checkpointer.save_checkpoint({"n": 0})
    checkpointer.wait()
    disk.is_full = True
    checkpointer.save_and_keep_only({"n": 1})
    with pytest.raises(OSError, match="No space"):
        waiter(checkpointer, saved)
    checkpointer.wait()
    assert os.listdir(tmp_path) == [saved.path.name]


def test_old_checkpoints_go_only_once_the_new_one_is_published(checkpointer, disk, tmp_path):
    threads = set()

    def note(*_):
        threads.add(threading.current_thread())
        return True

    checkpointer.add_recoverable("hooked", None, note, note, optional_load=True)
    disk.is_open.set()
    checkpointer.save_and_keep_only({"n": 0})
    checkpointer.wait()
    disk.is_open.clear()
    checkpointer.save_and_keep_only({"n": 1}, ckpt_predicate=note)
    assert on_disk(tmp_path) == [0]
    disk.is_open.set()
    checkpointer.wait()
    assert on_disk(tmp_path) == [1] and threads == {threading.main_thread()}


@pytest.mark.parametrize("keep_recent", [True, False])
def test_it_keeps_what_a_plain_save_keeps(tmp_path, keep_recent):
    kept = []
    for background in (False, True):
        folder = tmp_path / str(background)
        checkpointer = Checkpointer(folder, {"model": trained()[0]}, background=background)
        for n, loss in enumerate([5, 3, 4, 1, 9, 2, 8, 7]):
            checkpointer.save_and_keep_only(
                {"n": n, "loss": loss},
                name="same" if n in (3, 6) else None,
                num_to_keep=2,
                keep_recent=keep_recent,
                min_keys=["loss"],
            )
        checkpointer.wait()
        kept.append((on_disk(folder), len(os.listdir(folder))))
    assert kept[0] == kept[1]


def test_a_failing_hook_or_predicate_is_raised_at_once(checkpointer, disk, tmp_path):
    disk.is_open.set()
    with pytest.raises(KeyError):
        checkpointer.save_and_keep_only({"n": 0}, ckpt_predicate=lambda c: c.meta["epoch"])
    checkpointer.add_recoverable("bad", None, custom_save_hook=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpointer.save_and_keep_only({"n": 1})
    assert on_disk(tmp_path) == [0] and len(os.listdir(tmp_path)) == 1


def test_a_change_of_directory_meanwhile(tmp_path, disk, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpointer = Checkpointer("save", {"model": trained()[0]}, background=True)
    checkpointer.save_checkpoint({"n": 0})
    monkeypatch.chdir("save")
    disk.is_open.set()
    checkpointer.wait()
    assert on_disk(tmp_path / "save") == [0]


def test_a_forked_worker_does_not_wait_and_a_kill_loses_nothing(checkpointer, disk, tmp_path):
    checkpointer.save_checkpoint({"n": 0})
    with running(checkpointer.wait) as worker:
        assert exit_code(worker) == 0
    disk.is_open.set()
    checkpointer.wait()

    def killed():
        disk.is_open.clear()
        checkpointer.save_and_keep_only({"n": 1})
        time.sleep(0.05)
        die()

    with running(killed) as process:
        assert exit_code(process) == -9
    assert on_disk(tmp_path) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_full", [False, True])
def test_one_copy_at_most_and_none_afterwards(tmp_path, disk, is_full):
    from tests.test_memory import extra_memory, memory

    model = Buffers(weight=torch.ones(128 * MIB // 4))
    checkpointer = Checkpointer(tmp_path, {"model": model, "again": model}, background=True)
    disk.is_full, errors = is_full, []

    def save_twice():
        disk.open_soon()
        for action in (checkpointer.save_and_keep_only,) * 2 + (checkpointer.wait,):
            try:
                action()
            except OSError as error:
                errors.append(error)

    gc.disable()
    try:
        before = memory("VmRSS")
        assert 120 * MIB < extra_memory(save_twice) < (128 + 48) * MIB
        assert memory("VmRSS") - before < 32 * MIB and len(errors) == is_full
    finally:
        gc.enable()


AT_EXIT = """
import atexit, errno, os, sys, time
atexit.register(print, "handler ran")
import torch, lowmem_ckpt

write = os.pwritev
def late(*args):
    time.sleep(0.2)
    if sys.argv[1] == "full":
        raise OSError(errno.ENOSPC, "No space left")
    return write(*args)

os.pwritev = late
layers = {name: torch.nn.Linear(1200, 1200) for name in "ab"}
lowmem_ckpt.Checkpointer(sys.argv[1], layers, background=True).save_checkpoint({"n": 0})
"""


@pytest.mark.parametrize(("folder", "status", "kept"), [("free", 0, [0]), ("full", 1, [])])
def test_the_interpreter_waits_and_its_status_tells(tmp_path, folder, status, kept):
    command = [sys.executable, "-c", AT_EXIT, folder]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, on_disk(tmp_path / folder)) == (status, kept), result.stderr
    assert ("No space left" in result.stderr) == bool(status)
    assert len(os.listdir(tmp_path / folder)) == len(kept)
    assert result.stdout == "handler ran\n"


def test_the_status_of_a_forked_process_tells_too(checkpointer, disk):
    disk.is_full = True
    disk.is_open.set()
    process = multiprocessing.get_context("fork").Process(target=checkpointer.save_checkpoint)
    process.start()
    process.join(60)
    assert process.exitcode == 1


LATE = """
import atexit, torch
from lowmem_ckpt import Checkpointer

model = torch.nn.Linear(3000, 3000).requires_grad_(False)

@atexit.register
def save_and_load():
    for options in ({}, {"background": True}, {"frozen": "link"}, {"frozen": "skip"}):
        checkpointer = Checkpointer("save", {"model": model}, **options)
        print(checkpointer.save_checkpoint() == checkpointer.recover_if_possible())
"""


def test_a_handler_can_save_and_load_at_exit(tmp_path):
    assert run_python("-c", LATE, cwd=tmp_path).split() == ["True"] * 4


@pytest.mark.parametrize("options", [{}, {"background": True}, {"format": "safetensors"}], ids=str)
def test_all_works_where_no_thread_can_start(tmp_path, options):
    model, optimizer = trained(width=300_000)
    live_model, live_optimizer = trained(width=300_000, seed=1)
    with no_threads():
        saver = Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, **options)
        for n in range(2):
            saver.save_and_keep_only({"n": n})
        assert on_disk(tmp_path) == [1]
        loader = Checkpointer(tmp_path, {"model": live_model, "optimizer": live_optimizer})
        loader.recover_if_possible()
        average = lowmem_ckpt.average_checkpoints(loader.list_checkpoints(), "model")
    assert_same(live_optimizer.state_dict(), optimizer.state_dict())
    assert_same([live_model.state_dict(), average], [model.state_dict()] * 2)


def test_a_python_without_names_for_huge_pages(tmp_path, monkeypatch):
    for name in ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE"):
        monkeypatch.delattr(f"mmap.{name}", raising=False)
    saved, restored = Buffers(big=torch.randn(MIB)), Buffers(big=torch.zeros(MIB))
    Checkpointer(tmp_path, {"model": saved}, background=True).save_checkpoint()
    Checkpointer(tmp_path, {"model": restored}).recover_if_possible()
    assert_same(restored.state_dict(), saved.state_dict())
