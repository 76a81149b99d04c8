"""Libraries patch torch's own loaders, and the shortcuts must not go around them."""

import copy
import functools

import pytest
import torch

from tests.support import assert_same, load, mlp, save, trained


@pytest.fixture(params=["wrapped", "replaced"])
def patch(request, monkeypatch):
    def apply(owner, name, copies=False):
        original, calls = getattr(owner, name), []

        def patched(self, state_dict, *args, **kwargs):
            calls.append(self)
            return original(
                self, copy.deepcopy(state_dict) if copies else state_dict, *args, **kwargs
            )

        wrap = functools.wraps(original) if request.param == "wrapped" else lambda same: same
        monkeypatch.setattr(owner, name, wrap(patched))
        return calls

    return apply


@pytest.mark.parametrize("name", ["load_state_dict", "_load_from_state_dict"])
def test_a_patched_loader_of_modules_is_called(tmp_path, patch, name):
    save(tmp_path, model=(saved := mlp()))
    calls = patch(torch.nn.Module, name)
    load(tmp_path, model=(model := mlp()))
    assert model in calls
    assert_same(model.state_dict(), saved.state_dict())


def test_a_patched_loader_of_optimizers_gets_an_ordinary_state_dict(tmp_path, patch):
    _, saved = trained()
    save(tmp_path, optimizer=saved)
    calls = patch(torch.optim.Optimizer, "load_state_dict", copies=True)
    load(tmp_path, optimizer=(optimizer := torch.optim.AdamW(mlp().parameters())))
    assert calls == [optimizer]
    assert_same(optimizer.state_dict(), saved.state_dict())
