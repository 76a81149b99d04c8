"""Sharded state through the Checkpointer and the Pretrainer, on forked ranks."""

import functools
import gc
import os
import warnings
import weakref

import pytest

pytest.importorskip("torch", "2.6")

import torch
import torch.distributed as dist
from speechbrain.nnet.adapters import AdaptedModel, LoRA
from speechbrain.utils.checkpoints import Checkpointer as PlainCheckpointer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import save as dcp_save
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from lowmem_ckpt import Checkpointer, CheckpointError, Pretrainer
from tests.sharded.models import Net, build, full, shard, train
from tests.sharded.ranks import failures_of, on_ranks
from tests.support import assert_same
from tests.torch_versions import needs_torch

WAYS = ("fsdp", "hsdp", "tp", "fsdp+tp")
NEXT_STEPS = range(2, 4)


def save_each_way(root):
    expected = {}
    for how in WAYS:
        state = build(how)
        train(state)
        Checkpointer(root / how, state, buffer_size=256).save_checkpoint()
        expected[how] = full(state), train(state, NEXT_STEPS)
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints from four ranks and from one, each with its state and its next losses."""
    root = tmp_path_factory.mktemp("saved")
    expected = on_ranks(4, save_each_way, root)[0]
    for name, make in (
        ("plain", PlainCheckpointer),
        ("safetensors", functools.partial(Checkpointer, format="safetensors")),
    ):
        state = build(None)
        train(state)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "SpeechBrain's own averaging")
            make(root / name, state).save_checkpoint()
        expected[name] = full(state), train(state, NEXT_STEPS)
    return root, expected


def tensors_of(state):
    moments = [t for of_one in state["optimizer"].state.values() for t in of_one.values()]
    return [*state["optimizer"].param_groups[0]["params"], *moments]


def addresses(state):
    return [(t.to_local() if isinstance(t, DTensor) else t).data_ptr() for t in tensors_of(state)]


def resume_each(ways, root, expected):
    for how in ways:
        for source, (values, losses) in expected.items():
            state = build(how, seed=1)
            checkpointer = Checkpointer(root / source, state, buffer_size=256)
            assert checkpointer.recover_if_possible()
            assert_same(full(state), values, f"{source} to {how}")
            assert train(state, NEXT_STEPS) == pytest.approx(losses, rel=1e-5)

            before = addresses(state)
            checkpointer.recover_if_possible()
            assert_same(full(state), values, f"{source} to live {how}")
            assert addresses(state) == before


@pytest.mark.parametrize(("count", "ways"), [(3, ["fsdp"]), (4, WAYS)])
def test_every_layout_resumes_from_every_other(saved, count, ways):
    on_ranks(count, resume_each, ways, *saved)


def cut_unevenly_in_two_dimensions(root):
    for hidden in (3, 7):
        whole, cut = Net(hidden=hidden), shard(Net(1, hidden), "fsdp+tp")
        again = Net(2, hidden)
        for source, target in ((whole, cut), (cut, again)):
            Checkpointer(root, {"model": source}).save_checkpoint()
            Checkpointer(root, {"model": target}).recover_if_possible()
            assert_same(full(target), full(whole))


@needs_torch("2.8", "Uneven shards under both FSDP and TP")
def test_uneven_shards_on_a_mesh_of_two_dimensions(tmp_path):
    on_ranks(4, cut_unevenly_in_two_dimensions, tmp_path)


def test_one_process_resumes_unsharded(saved):
    resume_each([None], *saved)


def test_dcp_converts_a_model_for_plain_torch(saved, tmp_path):
    root, expected = saved
    (folder,) = root.glob("fsdp/CKPT*/model.ckpt")
    assert sorted(os.listdir(folder)) == [
        ".metadata",
        *(f"__{rank}_0.distcp" for rank in range(4)),
        "shards.index",
    ]
    dcp_to_torch_save(folder, tmp_path / "model.pt")
    model = Net(seed=1)
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert_same(full(model), expected["fsdp"][0]["model"])


class CountingSGD(torch.optim.SGD):
    """It keeps a plain tensor for each parameter, sharded or not."""

    def step(self):
        super().step()
        for state in self.state.values():
            state["counts"] = state.get("counts", 0) + torch.ones(9)


def other_optimizers_go_on_bit_for_bit(root):
    kinds = {
        "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
        "own": functools.partial(CountingSGD, momentum=0.9),
        "stateless": torch.optim.SGD,
        "nadam": torch.optim.NAdam,
        "adagrad": torch.optim.Adagrad,
        "fused": functools.partial(torch.optim.AdamW, fused=True, amsgrad=True),
    }
    for name, kind in kinds.items():
        first, second = build(make_optimizer=kind), build(make_optimizer=kind, seed=1)
        train(first)
        Checkpointer(root / name, first).save_checkpoint()
        Checkpointer(root / name, second).recover_if_possible()
        assert train(second, NEXT_STEPS) == train(first, NEXT_STEPS), name
        assert_same(full(second), full(first), name)


def unsharded_recoverables_are_files_as_ever(root):
    def make(seed):
        state = build(seed=seed)
        schedule = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
        return {**state, "schedule": schedule, "teacher": Net(seed + 5)}

    first, second = make(0), make(1)
    train(first)
    first["schedule"].step()
    warnings.simplefilter("error", UserWarning)
    checkpoint = Checkpointer(root, first).save_checkpoint()
    assert (checkpoint is None) == (dist.get_rank() > 0)
    loaded = Checkpointer(root, second, verify="first").recover_if_possible()
    assert_same(full(second), full(first))
    assert_same(torch.load(loaded.paramfiles["teacher"]), full(first["teacher"]))


def a_model_that_is_left_gathered_saves_and_loads(root):
    first, second, words = build(), build(seed=1), torch.arange(4)
    with torch.no_grad():
        expected, _ = first["model"](words), second["model"](words)
        assert not isinstance(second["model"].gate.weight, DTensor)
        Checkpointer(root, first).save_checkpoint()
        Checkpointer(root, second).recover_if_possible()
        assert_same(second["model"](words), expected)

        # A part of it, which `fully_shard` was not given.
        third = shard(Net(seed=2))
        first["model"](words), third(words)
        Checkpointer(root, {"gate": first["model"].gate}).save_checkpoint()
        Checkpointer(root, {"gate": third.gate}).recover_if_possible()
        assert_same(full(third.gate), full(Net().gate))


def load_hooks_run_and_may_compute(root):
    first, second, seen = build(), build(seed=1), []

    def double(module, state_dict, prefix, *_):
        state_dict[f"{prefix}weight"] = 2 * state_dict[f"{prefix}weight"]

    second["model"].block[0].register_load_state_dict_pre_hook(double)
    second["model"].register_load_state_dict_post_hook(lambda m, _: seen.append(full(m.gate)))
    Checkpointer(root, first).save_checkpoint()
    Checkpointer(root, second).recover_if_possible()
    expected = full(first["model"])
    expected["block.0.weight"] *= 2
    assert_same(full(second["model"]), expected)
    assert_same(seen, [full(first["model"].gate)])


def torch_may_swap_parameters(root):
    first, second = build(), build(seed=1)
    Checkpointer(root, first).save_checkpoint()
    torch.__future__.set_swap_module_params_on_conversion(True)
    Checkpointer(root, second).recover_if_possible()
    torch.__future__.set_swap_module_params_on_conversion(False)
    assert train(second) == train(first)


def a_pretrainer_starts_a_sharded_run(root):
    old = Net(seed=3)
    old.gate = torch.nn.Linear(6, 2)
    root.mkdir(exist_ok=True)
    torch.save(old.state_dict(), path := root / f"{dist.get_rank()}.ckpt")
    model = shard(Net()).to(torch.bfloat16)
    expected = {key: value.bfloat16() for key, value in old.state_dict().items()}
    expected.update({f"gate.{key}": value for key, value in full(model.gate).items()})
    pretrainer = Pretrainer(loadables={"model": model}, paths={"model": str(path)}, skip="gate")
    pretrainer.collect_files()
    pretrainer.load_collected()
    assert_same(full(model), expected)


def a_pretrainer_takes_a_sharded_checkpoint(root):
    state = build()
    Checkpointer(root, state).save_checkpoint(name="best")
    for model in (Net(seed=1), shard(Net(seed=1), "tp")):
        paths = {"model": str(root / "CKPT+best/model.ckpt")}
        # SpeechBrain's ranks would race to make one link.
        pretrainer = Pretrainer(root / f"collected-{dist.get_rank()}", {"model": model}, paths)
        pretrainer.collect_files()
        pretrainer.load_collected()
        assert_same(full(model), full(state["model"]))


def plain_dcp_can_have_written_it(root):
    first = build()
    train(first)
    by_name = get_optimizer_state_dict(first["model"], first["optimizer"])
    for name, optimizer_state in (("numbers", first["optimizer"].state_dict()), ("names", by_name)):
        hooks = {
            "model": lambda model, path: dcp_save(model.state_dict(), checkpoint_id=path),
            "optimizer": lambda _, path, state=optimizer_state: dcp_save(state, checkpoint_id=path),
        }
        Checkpointer(root / name, first, custom_save_hooks=hooks).save_checkpoint()
        second = build(seed=1)
        Checkpointer(root / name, second).recover_if_possible()
        assert_same(full(second), full(first), name)


def an_adapted_model_saves_only_its_adapters(root):
    def make(seed):
        model = AdaptedModel(Net(), LoRA, target_layers=["block.0"], adapter_kwargs={"rank": 3})
        torch.manual_seed(seed)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter)
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    first, second = make(0), make(1)
    Checkpointer(root, {"model": first}).save_checkpoint()
    checkpoint = Checkpointer(root, {"model": second}).recover_if_possible()
    assert_same(full(second), full(first))
    assert b"embedding" not in (checkpoint.paramfiles["model"] / ".metadata").read_bytes()


def wrappers_and_other_axes_make_no_difference(root):
    model, mesh = Net(), init_device_mesh("cpu", (2,))
    model.block = checkpoint_wrapper(model.block)
    fully_shard(model.block, mesh=mesh, shard_placement_fn=lambda p: Shard(p.dim() - 1))
    Checkpointer(root, {"model": fully_shard(model, mesh=mesh)}).save_checkpoint()
    for other in (Net(seed=1), shard(Net(seed=1))):
        Checkpointer(root, {"model": other}).recover_if_possible()
        assert_same(full(other), full(Net()))


def a_model_from_the_meta_device_needs_memory_first(root):
    Checkpointer(root, {"model": (saved := Net(seed=1))}).save_checkpoint(name="base")
    with torch.device("meta"):
        model = Net()
    paths = {"model": str(root / "CKPT+base/model.ckpt")}
    pretrainer = Pretrainer(loadables={"model": shard(model)}, paths=paths)
    pretrainer.collect_files()
    with pytest.raises(CheckpointError, match="meta"):
        pretrainer.load_collected()
    model.to_empty(device="cpu")
    pretrainer.load_collected()
    assert_same(full(model), full(saved))


def one_rank_alone_loads_into_an_unsharded_model(root):
    Checkpointer(root, {"model": shard(Net())}).save_checkpoint()
    if dist.get_rank() == 1:
        Checkpointer(root, {"model": (model := Net(seed=1))}).recover_if_possible()
        assert_same(full(model), full(Net()))


def a_mesh_may_leave_out_rank_0(root):
    def make(value):
        weight = distribute_tensor(torch.full((3, 2), value), DeviceMesh("cpu", [1]), [Shard(0)])
        return torch.nn.ParameterDict({"weight": torch.nn.Parameter(weight)})

    Checkpointer(root, {"model": make(1.0)}).save_checkpoint()
    Checkpointer(root, {"model": (model := make(0.0))}).recover_if_possible()
    assert model["weight"].to_local().sum() == 6 * dist.get_rank()


def nothing_lingers(root):
    first, second = build(), build(seed=1)
    train(first)
    Checkpointer(root, first).save_checkpoint()
    gc.collect()
    gc.disable()
    files = os.listdir("/dev/fd")
    Checkpointer(root, second).recover_if_possible()
    Checkpointer(root, second).save_checkpoint()
    state = second["optimizer"].state
    moments = [weakref.ref(s["exp_avg"].to_local().untyped_storage()) for s in state.values()]
    state.clear()
    assert moments and not any(moment() is not None for moment in moments)
    assert os.listdir("/dev/fd") == files
    gc.enable()


CHECKS = [
    other_optimizers_go_on_bit_for_bit,
    unsharded_recoverables_are_files_as_ever,
    a_model_that_is_left_gathered_saves_and_loads,
    load_hooks_run_and_may_compute,
    torch_may_swap_parameters,
    a_pretrainer_starts_a_sharded_run,
    a_pretrainer_takes_a_sharded_checkpoint,
    plain_dcp_can_have_written_it,
    an_adapted_model_saves_only_its_adapters,
    wrappers_and_other_axes_make_no_difference,
    a_model_from_the_meta_device_needs_memory_first,
    one_rank_alone_loads_into_an_unsharded_model,
    a_mesh_may_leave_out_rank_0,
    nothing_lingers,
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CHECKS, 2, tmp_path_factory.mktemp("checks"))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, failures):
    assert check not in failures, failures[check]
