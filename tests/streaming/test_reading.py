"""Any layout into any layout, across every boundary, on any system."""

import errno
import os
import random
import threading

import pytest
import torch

from lowmem_ckpt import DamagedCheckpointError
from tests.support import Buffers, assert_same, load, mlp, random_views, save
from tests.torch_versions import add_load_pre_hook


@pytest.mark.parametrize("seed", range(60))
def test_random_layouts(tmp_path, seed):
    rng = random.Random(seed)
    saved, bases, targets = random_views(rng, "cpu")
    expected = [base.clone() for base in bases]
    for name, base in zip(saved, expected, strict=True):
        view = targets[name]
        base.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(saved[name])
    save(tmp_path, model=Buffers(**saved))
    options = {"buffer_size": rng.choice([1, 200, 1500, "1MiB"]), "verify": rng.random() < 0.7}
    load(tmp_path, options, model=Buffers(**targets))
    # The memory between a target's elements must be as it was.
    assert_same(bases, expected)


def mixed():
    """Enough for several threads, with tensors that take each path."""
    small = {f"small{n}": torch.randn(n) for n in range(600)}
    return Buffers(large=torch.randn(5_000_001), view=torch.randn(2000, 999)[1:, ::2], **small)


@pytest.mark.parametrize("system", ["linux", "no_preadv", "short_reads", "no_advice"])
def test_large_and_small_tensors(tmp_path, monkeypatch, system):
    saved, model = mixed(), mixed()
    save(tmp_path, model=saved)
    if system == "no_preadv":
        for name in ("preadv", "posix_fadvise", "sched_getaffinity"):
            monkeypatch.delattr(os, name, raising=False)
    elif system == "short_reads":
        preadv = os.preadv
        monkeypatch.setattr(
            os, "preadv", lambda file, views, at: preadv(file, [v[:999] for v in views[:1]], at)
        )
    elif system == "no_advice":
        monkeypatch.setattr(os, "posix_fadvise", failing(errno.ENOSYS), raising=False)
    load(tmp_path, model=model)
    assert_same(model.state_dict(), saved.state_dict())


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def test_an_io_error_on_a_thread_is_raised_as_it_is(tmp_path, monkeypatch):
    path = save(tmp_path, model=mixed()).paramfiles["model"]
    preadv, threads = os.preadv, threading.active_count()

    def only_on_main(*args):
        is_main = threading.current_thread() is threading.main_thread()
        return (preadv if is_main else failing(errno.EIO))(*args)

    monkeypatch.setattr(os, "preadv", only_on_main)
    with pytest.raises(OSError) as raised:
        load(tmp_path, model=mixed())
    assert (raised.value.errno, raised.value.filename) == (errno.EIO, str(path))
    assert threading.active_count() == threads


def test_a_file_that_is_cut_during_the_load(tmp_path):
    path = save(tmp_path, model=mixed()).paramfiles["model"]
    model = mixed()
    add_load_pre_hook(model, lambda *_: os.truncate(path, 9_000_000))
    with pytest.raises(DamagedCheckpointError, match="'large' is cut short"):
        load(tmp_path, {"verify": False}, model=model)


def test_a_freed_storage_is_not_written_to(tmp_path):
    model = mlp()
    save(tmp_path, model=model)
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        load(tmp_path, model=model)
