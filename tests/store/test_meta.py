"""Meta as recipes produce it."""

import collections
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer

from lowmem_ckpt import Checkpointer
from tests.formats.test_bad_files import MakesFolder

VALUES = [
    (torch.tensor(0.25), 0.25),
    (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
    (torch.tensor([3]), 3),
    (torch.tensor(True), True),
    (torch.arange(6.0).view(2, 3).t()[1:], [[1.0, 4.0], [2.0, 5.0]]),
    (torch.ones((), requires_grad=True) * 2, 2.0),
    (torch.nn.Parameter(torch.ones(2)), [1.0, 1.0]),
    (torch.Size([2, 3]), [2, 3]),
    (np.float64(0.1), 0.1),
    (np.float32(0.5), 0.5),
    (np.int16(-7), -7),
    (np.True_, True),
    (np.str_("é"), "é"),
    (np.array([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
    ((1, (np.float32(2), "x")), [1, [2.0, "x"]]),
    ({"wer": torch.tensor(1.5), (1, 2): None}, {"wer": 1.5, "(1, 2)": None}),
    (collections.OrderedDict(a=1), {"a": 1}),
    (collections.defaultdict(list, a=[1]), {"a": [1]}),
    (Path("/data/train.json"), "/data/train.json"),
    ("caf\udce9.wav", "caf\udce9.wav"),
    ("1e-3: !!python/name:os.system 'no'\n", "1e-3: !!python/name:os.system 'no'\n"),
]


@pytest.mark.parametrize("writer", [Checkpointer, PlainCheckpointer])
@pytest.mark.parametrize(("value", "plain"), VALUES, ids=lambda value: type(value).__name__)
def test_values_are_read_as_plain_ones(tmp_path, writer, value, plain):
    saved = writer(tmp_path).save_checkpoint({"value": value})
    (listed,) = Checkpointer(tmp_path).list_checkpoints()
    assert listed.meta["value"] == plain and type(listed.meta["value"]) is type(plain)
    if writer is Checkpointer:
        assert [saved] == [listed] == PlainCheckpointer(tmp_path).list_checkpoints()


def test_values_of_every_kind_rank_together(tmp_path):
    losses = [torch.tensor(3.0), np.float32(1), 2, torch.tensor([0.5]), np.float64("nan")]
    for number, loss in enumerate(losses):
        kind = (PlainCheckpointer, Checkpointer)[number % 2]
        kind(tmp_path).save_checkpoint({"loss": loss, "number": number})
    ranked = Checkpointer(tmp_path).find_checkpoints(min_key="loss")
    assert [checkpoint.meta["number"] for checkpoint in ranked] == [3, 1, 2, 0, 4]


def test_an_enum_is_saved_as_its_value(tmp_path):
    stage = enum.Enum("Stage", {"VALID": "valid"})
    assert Checkpointer(tmp_path).save_checkpoint({"stage": stage.VALID}).meta["stage"] == "valid"


@pytest.mark.parametrize(
    ("meta", "error", "cause"),
    [
        ({"stats": {"model": object()}}, TypeError, r"meta\['stats'\]\['model'\] is a object"),
        ({"z": torch.tensor(1j)}, TypeError, "complex"),
        ({"unixtime": "noon"}, ValueError, "unixtime"),
    ],
)
def test_meta_that_cannot_be_saved(tmp_path, meta, error, cause):
    with pytest.raises(error, match=cause):
        Checkpointer(tmp_path).save_checkpoint(meta)
    assert not list(tmp_path.iterdir())


def test_reading_runs_no_code(tmp_path):
    code = MakesFolder(tmp_path / "ran")
    torch.save(code, tmp_path / "payload", _use_new_zipfile_serialization=False)
    payload = yaml.dump((tmp_path / "payload").read_bytes()).replace("\n", "\n ")
    folder = PlainCheckpointer(tmp_path).save_checkpoint({"direct": code, "loss": 1}).path
    with open(folder / "CKPT.yaml", "a") as file:
        file.write(f"nested: !!python/object/apply:torch.storage._load_from_bytes\n- {payload}")
    meta = Checkpointer(tmp_path).find_checkpoint(min_key="loss").meta
    assert "mkdir" in meta["direct"] and meta["nested"] == "<torch.storage._load_from_bytes>"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    ["", "# yamllint disable\n", "loss: 1", "- a", "a: [", "\0" * 80, "a: " + "[" * 100_000],
    ids=lambda text: repr(text[:12]),
)
def test_unreadable_meta_breaks_no_listing(tmp_path, text):
    checkpointer = Checkpointer(tmp_path)
    good, bad = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    (bad.path / "CKPT.yaml").write_text(text)
    assert checkpointer.list_checkpoints() == [good]
