"""A mirrored checkpoint never goes for the sake of a useless one."""

import math

import numpy as np
import pytest

from tests.cli.commands import call
from tests.dropin.test_flaws import Run


@pytest.mark.parametrize("name", [None, "last"])
@pytest.mark.parametrize("flaw", ["non-finite", "unloadable"])
def test_one_that_only_the_mirror_has_stays(bucket, tmp_path, flaw, name):
    Run(tmp_path / "first", bucket.kind).save(0.5, name=name)
    run = Run(tmp_path / "second", bucket.kind, background=True)
    run.step, run.model.extra = 1, np.zeros(1) if flaw == "unloadable" else None
    for loss in (0.1, 0.0):
        run.save(loss, math.nan if flaw == "non-finite" else None, name=name)
    assert bucket.steps() == [1, 3]
    assert flaw in call("list", bucket.url, status=1).out

    # A third machine knows of the flaw from the record alone.
    third = Run(tmp_path / "third", bucket.kind)
    third.checkpointer.delete_checkpoints(min_keys=["loss"])
    third.checkpointer.wait()
    assert bucket.steps() == [1, 3] and third.left() == []
    key = {} if flaw == "non-finite" else {"max_key": "loss"}
    assert third.checkpointer.recover_if_possible(**key).meta["step"] == 1


def test_a_name_that_was_reused_without_the_mirror_keeps_the_good_one_there(bucket, tmp_path):
    Run(tmp_path / "first", bucket.kind).save(0.5, name="last")
    (tmp_path / "first/CKPT+last").rename(tmp_path / "elsewhere")
    offline = Run(tmp_path / "first")
    offline.step = 1
    offline.save(0.0, math.nan, name="last")
    run = Run(tmp_path / "first", bucket.kind)
    run.checkpointer.save_checkpoint({"step": 3})
    run.checkpointer.wait()
    assert bucket.steps() == [1, 3]
