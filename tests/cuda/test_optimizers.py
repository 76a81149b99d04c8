import inspect

import pytest
import torch
from torch import optim

from tests.cuda.support import GPU
from tests.support import assert_same, load, load_plainly, mlp, save, trained


def with_step_on_the_device():
    for name, kind in vars(optim).items():
        if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]:
            for flag in sorted({"fused", "capturable"} & set(inspect.signature(kind).parameters)):
                yield pytest.param(kind, flag, id=f"{name}-{flag}")
    yield pytest.param(optim.AdamW, "maximize", id="AdamW")
    yield pytest.param(optim.NAdam, "maximize", id="NAdam")


@pytest.mark.parametrize(("kind", "flag"), list(with_step_on_the_device()))
def test_state_goes_where_torchs_loader_puts_it(tmp_path, kind, flag):
    _, saved = trained(lambda p: kind(p, **({"momentum": 0.9} if kind is optim.SGD else {})))
    saved.param_groups[0][flag] = True
    save(tmp_path, optimizer=saved)
    optimizer, expected = (kind(mlp().to(GPU).parameters()) for _ in range(2))
    load_plainly(tmp_path, optimizer=expected)
    if kind is optim.NAdam and flag != "capturable":
        for entry in expected.state.values():  # Where `step()` makes it.
            entry["mu_product"] = entry["mu_product"].cpu()

    def tensors(each):
        return [tensor for entry in each.state.values() for tensor in entry.values()]

    load(tmp_path, optimizer=optimizer)
    fresh = tensors(optimizer)
    assert [tensor.device for tensor in fresh] == [tensor.device for tensor in tensors(expected)]
    assert_same(optimizer.state_dict(), expected.state_dict())
    for tensor in fresh:
        tensor.copy_(torch.zeros(tensor.shape))
    load(tmp_path, optimizer=optimizer)
    assert list(map(id, tensors(optimizer))) == list(map(id, fresh))
    assert_same(optimizer.state_dict(), expected.state_dict())
