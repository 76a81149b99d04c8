"""The power fails after each call of three saves and prunes, the first into a new folder."""

import shutil

import pytest

from lowmem_ckpt import storage
from tests.crashes.training import NAMES, Training, assert_next_save_tidies, contents, resumed_step
from tests.crashes.volatile_disk import VolatileDisk
from tests.storage_calls import LOOKS, intercepted

SAVE = "results/seed/save"


def outcomes(base, name, skips_sync):
    """Return what a cut can leave, each with the steps that may be resumed from it."""
    base.mkdir()
    disk, found = VolatileDisk(base), {}
    allowed = (None, 1)

    def cut():
        for files in disk.after_power_cut():
            # What is inside a hidden folder makes no difference, and has thousands of variants.
            outline = frozenset(i for i in files.items() if "/" not in i[0].partition("/.")[2])
            found.setdefault((outline, allowed), files)

    def follow(call, perform):
        result = perform()
        if call.name not in LOOKS and not (call.name == "sync" and skips_sync(call.path)):
            disk.follow(call)
            cut()
        return result

    with intercepted(base, follow):
        storage.make_folders(base / SAVE)  # Or SpeechBrain's constructor would, unseen.
        training = Training(base / SAVE)
        for step in (1, 2, 3):
            training.go_to(step)
            training.save(name)
            allowed = (step,)
            cut()
            training.checkpointer.delete_checkpoints()
            allowed = (step, step + 1)
    assert disk.now() == contents(base), "a call went unseen"
    return [(files, steps) for (_, steps), files in found.items()]


def materialise(files, base):
    shutil.rmtree(base)
    base.mkdir()
    for name, content in files.items():
        if content is None:
            (base / name).mkdir()
        else:
            (base / name).write_bytes(content)


def resume_after_each_cut(base, name, skips_sync=lambda path: False):
    for files, allowed in outcomes(base, name, skips_sync):
        materialise(files, base)
        try:
            step = resumed_step(base / SAVE)
        except Exception as error:
            raise AssertionError(f"cannot resume from {sorted(files)}") from error
        assert step in allowed, f"cannot resume at {allowed} from {sorted(files)}"
        yield step


@pytest.mark.parametrize("name", NAMES)
def test_a_save_that_has_returned_is_never_lost(tmp_path, name):
    steps = set()
    for step in resume_after_each_cut(tmp_path / "disk", name):
        steps.add(step)
        assert_next_save_tidies(tmp_path / "disk" / SAVE, name)
    assert steps == {None, 1, 2, 3}


@pytest.mark.parametrize(
    "skipped", ["*", "model.ckpt", "counter.ckpt", "extra.bin", "more", ".saving-*", "save", "seed"]
)
def test_a_missing_sync_would_be_caught(tmp_path, skipped):
    with pytest.raises(AssertionError, match="cannot resume"):
        list(resume_after_each_cut(tmp_path / "disk", None, lambda path: path.match(skipped)))
