"""Keeping and choosing."""

import random
import shutil

import pytest
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

from lowmem_ckpt import Checkpointer, ckpt_recency
from tests.support import mlp


def names(checkpoints):
    return [checkpoint.path.name.removeprefix("CKPT+") for checkpoint in checkpoints]


@pytest.mark.filterwarnings("ignore:No checkpoint in")
@pytest.mark.parametrize("seed", range(40))
def test_sound_checkpoints_are_treated_as_in_speechbrain(tmp_path, seed):
    rng = random.Random(seed)
    plain = PlainCheckpointer(tmp_path / "plain")
    for number in rng.sample(range(20), rng.randrange(9)):
        meta = {key: rng.randrange(3) for key in ("wer", "acc") if rng.random() < 0.8}
        plain.save_checkpoint({**meta, "unixtime": number}, name=number)
    ours = Checkpointer(shutil.copytree(tmp_path / "plain", tmp_path / "ours"))
    predicate = rng.choice([None, lambda c: c.meta["unixtime"] % 3])
    for query in (
        {},
        {"min_key": "wer"},
        {"max_key": "acc", "min_key": "wer", "max_num_checkpoints": 2},
        {"importance_key": lambda c: (c.meta.get("acc", 9), -c.meta["unixtime"] // 5)},
    ):
        found = [c.find_checkpoints(ckpt_predicate=predicate, **query) for c in (ours, plain)]
        assert names(found[0]) == names(found[1])
    policy = {
        "num_to_keep": rng.randrange(3),
        "min_keys": rng.choice([None, ["wer"]]),
        "max_keys": rng.choice([None, ["acc"]]),
        "importance_keys": rng.choice([[], [ckpt_recency]]),
        "ckpt_predicate": predicate,
    }
    for checkpointer in (ours, plain):
        checkpointer.delete_checkpoints(**policy)
    assert names(ours.find_checkpoints()) == names(plain.find_checkpoints())


@pytest.mark.parametrize("bad", [float("nan"), None, "n/a"])
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "policy",
    [
        {"min_keys": ["loss"]},
        {"max_keys": ["loss"]},
        {"importance_keys": [lambda c: c.meta["loss"]]},
    ],
    ids=lambda policy: next(iter(policy)),
)
def test_a_metric_that_is_no_number_never_evicts_one_that_is(tmp_path, policy, position, bad):
    losses = [2.0, 1.0]
    losses.insert(position, bad)
    checkpointer = Checkpointer(tmp_path)
    for loss in losses:
        checkpointer.save_and_keep_only({"loss": loss}, keep_recent=False, **policy)
    (kept,) = checkpointer.list_checkpoints()
    assert kept.meta["loss"] == (1.0 if "min_keys" in policy else 2.0)


def test_a_number_that_was_typed_into_the_file(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    path = checkpointer.save_checkpoint({"loss": 7}, name="typed").path / "CKPT.yaml"
    path.write_text(path.read_text().replace("loss: 7", "loss: 1e-3"))
    checkpointer.save_checkpoint({"loss": 0.5}, name="other")
    assert names(checkpointer.find_checkpoints(min_key="loss")) == ["typed", "other"]


@pytest.mark.parametrize("torn_is_first", [False, True])
def test_a_torn_checkpoint_never_evicts_a_good_one(tmp_path, torn_is_first):
    objects = {"model": mlp(), "other": mlp()}
    saves = [("good", 2), ("torn", 1)][:: -1 if torn_is_first else 1]
    for name, loss in saves:
        PlainCheckpointer(tmp_path, objects).save_checkpoint({"loss": loss}, name=name)
    (tmp_path / "CKPT+torn/other.ckpt").unlink()
    Checkpointer(tmp_path, objects).save_and_keep_only({"loss": 3}, name="new", min_keys=["loss"])
    assert {path.name for path in tmp_path.iterdir()} == {"CKPT+good", "CKPT+torn", "CKPT+new"}


@pytest.mark.parametrize(
    "action",
    [
        lambda c: c.recover_if_possible(min_key="wer"),
        lambda c: c.find_checkpoints(max_key="wer"),
        lambda c: c.delete_checkpoints(min_keys=["wer"]),
    ],
)
def test_a_mistyped_key_warns_and_lists_those_that_exist(tmp_path, action):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint({"WER": 1})
    with pytest.warns(UserWarning, match=r"'wer'.*\['WER', 'end-of-epoch', 'unixtime'\]"):
        assert not action(checkpointer)
    assert len(checkpointer.list_checkpoints()) == 1


def test_bad_arguments(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    with pytest.raises(ValueError, match="only one of"):
        checkpointer.find_checkpoint(ckpt_recency, min_key="loss")
    with pytest.raises(ValueError, match="num_to_keep"):
        checkpointer.delete_checkpoints(num_to_keep=-1)
    with pytest.raises(ValueError, match="cannot be a path"):
        checkpointer.save_checkpoint(name="../elsewhere")


def test_text_ranks_as_text_even_if_some_looks_like_a_number(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    for commit in ("9abc", "12e4"):
        checkpointer.save_checkpoint({"commit": commit}, name=commit)
    assert names(checkpointer.find_checkpoints(max_key="commit")) == ["9abc", "12e4"]


def test_what_a_subclass_does_not_find_is_not_deleted(tmp_path):
    class Pinning(Checkpointer):
        def find_checkpoints(self, **query):
            return [c for c in super().find_checkpoints(**query) if "pinned" not in c.meta]

    checkpointer = Pinning(tmp_path)
    for name in ("pinned", "old", "new"):
        checkpointer.save_and_keep_only({name: True}, name=name)
    assert sorted(names(checkpointer.list_checkpoints())) == ["new", "pinned"]


def test_a_link_that_is_kept_keeps_its_target(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint(name="epoch1")
    (tmp_path / "CKPT+best").symlink_to("CKPT+epoch1")
    checkpointer.delete_checkpoints()
    assert sorted(names(checkpointer.list_checkpoints())) == ["best", "epoch1"]
    checkpointer.save_and_keep_only(name="epoch2")
    assert [path.name for path in tmp_path.iterdir()] == ["CKPT+epoch2"]
