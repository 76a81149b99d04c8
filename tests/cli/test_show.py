import pytest
import torch

from tests.cli.commands import KINDS, Run, call, cut, fails, flip_weight, last_weight
from tests.support import save_state


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_is_shown_or_said_to_be_left_out(tmp_path, kind):
    run = Run(tmp_path, kind, losses=[1])
    # No data is read, so this goes unnoticed.
    flip_weight(run.file(0), last_weight(run.states[0]))
    report = call("show", run.saved[0].path, "--json").json
    assert report["meta"] == run.saved[0].meta
    assert {part["name"] for part in report["recoverables"]} == set(run.saved[0].paramfiles)
    parts = [part for part in report["recoverables"] if part["name"] == "model"]
    shown = {t["key"]: (t["dtype"], t["shape"], t["size"]) for p in parts for t in p["tensors"]}
    assert bool(parts[0]["left_out"]) == (kind in ("skip", "adapted"))
    assert shown == {
        key: (str(tensor.dtype)[len("torch.") :], list(tensor.shape), tensor.nbytes)
        for key, tensor in run.states[0].items()
        if key not in parts[0]["left_out"]
    }
    assert parts[0]["size"] == run.file(0).stat().st_size
    text = call("show", run.saved[0].path).out
    assert all(key in text for key in shown) and "exp_avg" in text
    assert "exp_avg" not in call("show", run.saved[0].path, "--only", "model.ckpt").out
    assert "exp_avg" not in call("show", run.saved[0].path, "--summary").out


def test_ties_count_once_and_sparse_tensors_show_their_parts(tmp_path):
    weight = torch.ones(4, 5).half()
    state = {"in": weight, "out": weight, "sparse": torch.eye(3).to_sparse()}
    (part,) = call("show", save_state(tmp_path, state).paramfiles["model"], "--json").json[
        "recoverables"
    ]
    assert [t["tied_to"] for t in part["tensors"]] == [None, "in", None, None]
    assert part["dtypes"] == {"float16": 40, "int64": 48, "float32": 12}


def test_a_bad_file_does_not_hide_the_others(tmp_path):
    run = Run(tmp_path, losses=[1])
    cut(run.file(0, "optimizer"))
    torch.save({"hook": pytest.approx}, run.saved[0].path / "foreign.ckpt")
    text = call("show", run.saved[0].path, status=1).out
    assert "1.running_mean" in text and "optimizer.ckpt is damaged" in text
    assert "foreign.ckpt was refused" in text
    assert "is damaged" in call("show", run.file(0, "optimizer"), status=1).out
    assert run.saved[0].path.name in fails("show", tmp_path)
    assert "only counter, foreign, model" in fails("show", run.saved[0].path, "--only", "modle")
