"""Fails when a private interface of torch that we use changes."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lowmem_ckpt import torch_private, torch_versions
from lowmem_ckpt.formats import trust
from lowmem_ckpt.formats.torch_reader import _BUILDERS
from tests.torch_versions import add_load_pre_hook


def test_default_safe_globals():
    trusted = trust.default_globals()
    unknown = {name for name in _BUILDERS if "numpy" not in name} - trusted.keys()
    assert unknown <= {"builtins.getattr", *(n for n in unknown if n.startswith("torch._utils."))}
    assert not any(hasattr(torch._utils, name.removeprefix("torch._utils.")) for name in unknown)
    assert len(torch_private.annealing_functions()) == 4
    assert trusted["torch.BFloat16Storage"].dtype == torch.bfloat16
    assert "builtins.eval" not in trusted


def test_typed_storage():
    storage = torch_private.typed_storage(torch.ones(2), torch.int32)
    rebuild = torch_private.default_safe_globals()["torch._utils._rebuild_tensor"]
    assert rebuild(storage, 1, (), ()).view(torch.float32) == 1


def test_unwrap_storage():
    tensor = torch.ones(2)
    for view in (tensor, tensor[1:]):
        memory, kind, dtype = torch_private.unwrap_storage(view.__reduce_ex__(2)[1][0])
        assert torch_private.storage_id(memory) == torch_private.storage_id(
            tensor.untyped_storage()
        )
        assert (kind, dtype) == (torch.FloatStorage, torch.float32)
    assert torch_private.storage_classes()[dtype] is kind


def test_a_weak_reference_follows_the_memory():
    view = torch.arange(4.0)[2:]
    reference = torch_private.weak_storage(view.untyped_storage())
    assert reference().data_ptr() == view.untyped_storage().data_ptr()
    del view
    assert reference() is None


def test_swapping_tensors():
    first, second = nn.Parameter(torch.ones(2, device="meta")), torch.arange(3)
    first.note = "first"
    torch_versions.swap_tensors(first, second)
    assert (type(first), first.tolist(), vars(first)) == (torch.Tensor, [0, 1, 2], {})
    assert (type(second), second.is_meta, second.note) == (nn.Parameter, True, "first")
    assert first.add_(1) is first and first[1:]._base is first
    kept = weakref.ref(first)
    with pytest.raises(RuntimeError, match="weak"):
        torch_versions.swap_tensors(first, second)
    del first
    assert kept() is None


def test_location_restorer():
    memory = torch.ones(1).untyped_storage()
    assert torch_private.location_restorer(None)(memory, "cpu") is memory
    assert torch_private.location_restorer("cpu")(memory, "cuda:3") is memory


def test_validation_of_sparse_tensors():
    rebuild = torch_private.default_safe_globals()["torch._utils._rebuild_sparse_tensor"]
    rebuild(torch.sparse_coo, (torch.tensor([[5]]), torch.ones(1), (2,)))
    with pytest.raises(RuntimeError):
        torch_private.validate_rebuilt_sparse_tensors()
    torch_private.validate_rebuilt_sparse_tensors()


def test_what_a_mode_sees():
    seen = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    with Spy(), torch.no_grad(), torch_private.outside_modes():
        torch.ones(1)
    assert seen == {torch_private.set_grad_enabled}


def test_tensor_without_data():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch_private.tensor_without_data(cls, (2**40,), (1,), torch.half, "cpu")

    tensor = Hollow.__torch_dispatch__(None, None)
    assert (tensor.shape, tensor.dtype, tensor.is_cpu) == ((2**40,), torch.half, True)
    marked, plain = torch.ones(1), torch.ones(1)
    vars(marked).update(vars(nn.Parameter(tensor)))
    for real in (marked, plain):
        torch_private.complete_parameter(real)
    assert (type(marked), type(plain)) == (nn.Parameter, torch.Tensor)


def test_the_parts_of_a_module():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("transient", torch.ones(1), persistent=False)
    assert list(torch_private.own_tensors(layer)) == list(layer.state_dict()) == ["weight", "kept"]
    parent = nn.ModuleDict({"a": layer, "b": layer, "c": None})
    assert torch_private.tensor_types(parent) == {nn.Parameter, torch.Tensor}
    assert torch_private.all_modules(parent) == list(parent.modules())
    assert torch_private.children(parent) == {"a": layer, "b": layer}
    assert [torch_private.is_child_set_to_none(parent, name) for name in "acd"] == [0, 1, 0]


def test_stock_loading():
    layers = [nn.Linear(1, 1) for _ in range(4)]
    add_load_pre_hook(layers[1], print)
    layers[2].register_load_state_dict_post_hook(print)
    layers[3]._load_from_state_dict = print
    found = list(map(torch_private.has_stock_loading, [*layers, nn.BatchNorm1d(1)]))
    assert found == [True, False, False, False, False]


def test_load_hooks():
    module = nn.BatchNorm1d(1)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    def found():
        return (
            torch_private.module_pre_hooks(module),
            torch_private.has_module_post_hooks(module),
            torch_private.has_optimizer_pre_hooks(optimizer),
        )

    assert found() == ([], False, False)
    add_load_pre_hook(module, found)
    module.register_load_state_dict_post_hook(found)
    optimizer.register_load_state_dict_pre_hook(found)
    assert found() == ([found], True, True)
    assert torch_private.module_loader(module).__module__ == nn.BatchNorm1d.__module__


def test_a_prepended_post_hook_runs_first():
    module, calls = nn.Module(), []
    module.register_load_state_dict_post_hook(lambda *_: calls.append("old"))
    with torch_private.prepend_module_post_hook(module, lambda *_: calls.append("new")):
        module.load_state_dict({})
    module.load_state_dict({})
    assert calls == ["new", "old", "old"]


def test_metadata():
    module, seen = nn.BatchNorm1d(1), []
    state = module.state_dict()
    assert torch_private.get_metadata(state) == {"": {"version": 2}}
    torch_private.set_metadata(state, {"": {"version": 7}})
    add_load_pre_hook(module, lambda *args: seen.append(args[3]))
    module.load_state_dict(state)
    assert seen == [{"version": 7}]


def test_set_own_tensor_and_own_state():
    norm, new = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2))
    norm.child = nn.Linear(1, 1)
    torch_private.set_own_tensor(norm, "bias", new)
    torch_private.set_own_tensor(norm, "running_var", new.detach())
    state = torch_private.own_state(norm)
    assert list(state) == list(nn.BatchNorm1d(2).state_dict())
    assert state["bias"] is new and norm.get_buffer("running_var").data_ptr() == new.data_ptr()


def test_lazily_negated():
    values = torch.arange(3.0)
    negated = torch_private.lazily_negated(values)
    assert negated.is_neg() and negated.data_ptr() == values.data_ptr()
    assert negated.tolist() == [0, -1, -2] and not torch_private.lazily_negated(negated).is_neg()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread may keep its team")
def test_one_thread_computes_alone_and_the_others_keep_their_teams():
    def team_size(alone):
        if alone:
            torch_private.compute_on_this_thread_alone()
        return torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for alone, expected in [(True, 1), (False, 3)]:
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(team_size, alone).result() == expected
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_post_hook_is_dropped_without_its_handle():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    dropped, kept = [], []
    hook = dropped.append
    optimizer.register_load_state_dict_post_hook(hook)
    optimizer.register_load_state_dict_post_hook(kept.append)
    torch_private.drop_post_hook([optimizer], hook)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (dropped, kept) == ([], [optimizer])


def test_torchs_own_loaders_do_not_count_as_patched():
    assert not torch_private.is_patched(torch.optim.Optimizer.load_state_dict)
    assert not torch_private.has_patched_module_loading()


def test_parameter_names():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(nn.Linear(2, 2)))
    names = torch_private.parameter_names(model, "m/")
    assert [names[id(p)] for p in model.parameters()] == [f"m/{k}" for k in model.state_dict()]


def test_the_default_cast_of_optimizers_is_told_from_others():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to:
                seen.append(torch_private.is_optimizers_default_cast(sys._getframe().f_back))
                assert "dtype" in kwargs
            return func(*args, **(kwargs or {}))

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    state_dict = {**optimizer.state_dict(), "state": {0: {"momentum_buffer": torch.ones(1)}}}
    with Spy():
        optimizer.load_state_dict(state_dict)
        torch.ones(1).to(dtype=torch.float64)
    assert seen == [True, False]
