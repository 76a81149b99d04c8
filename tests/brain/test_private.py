"""What `Brain` assumes of the insides of SpeechBrain and torch. If one fails, adapt `Brain`."""

import ast
import inspect
import textwrap

import pytest
import speechbrain as sb
import torch
import torch.distributed as dist
from speechbrain.dataio.dataloader import SaveableDataLoader
from speechbrain.dataio.sampler import DynamicBatchSampler
from torch.utils.data import DataLoader

import lowmem_ckpt
from lowmem_ckpt.brain import private
from lowmem_ckpt.torch_private import default_store
from tests.brain.runs import Samples

OVERRIDDEN = [
    name for name in vars(lowmem_ckpt.Brain) if inspect.isfunction(vars(sb.Brain).get(name))
]


@pytest.mark.parametrize("name", sorted(set(OVERRIDDEN) - {"evaluate"}))
def test_overrides_take_speechbrains_parameters(name):
    def parameters(cls):
        return [(p.name, p.default) for p in inspect.signature(vars(cls)[name]).parameters.values()]

    assert parameters(lowmem_ckpt.Brain) == parameters(sb.Brain)


def test_no_override_has_lost_its_original():
    ours = {name for name, value in vars(lowmem_ckpt.Brain).items() if inspect.isfunction(value)}
    assert ours == set(OVERRIDDEN)
    assert isinstance(sb.Brain._optimizer_step_limit_exceeded, property)


def test_speechbrains_step_only_hands_the_outputs_on():
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(sb.Brain.fit_batch)))))

    def is_read(node):
        return getattr(node, "id", None) == "outputs" and isinstance(node.ctx, ast.Load)

    takers = [n.func.attr for n in nodes if isinstance(n, ast.Call) and any(map(is_read, n.args))]
    assert set(takers) == {"compute_objectives", "on_fit_batch_end"}
    assert len(takers) == sum(map(is_read, nodes))


@pytest.mark.parametrize("kind", [DataLoader, SaveableDataLoader])
def test_a_loader_skips_once_and_without_reading(kind):
    read = []
    loader = kind(range(8), 2, collate_fn=lambda batch: read.extend(batch) or batch)
    private.skip_batches(loader, 2)
    iterator = iter(loader)
    assert (next(iterator), read, private.batches_taken(iterator)) == ([4, 5], [4, 5], 3)
    assert next(iter(loader)) == [0, 1]


def test_persistent_workers_are_seen():
    loader = DataLoader(range(1), num_workers=1, persistent_workers=True)
    assert not private.has_persistent_workers(loader)
    list(loader)
    assert private.has_persistent_workers(loader)


def test_the_plan_of_a_dynamic_sampler():
    def sampler(limit):
        return DynamicBatchSampler(Samples(6), limit, bucket_boundaries=[3], lengths_list=[1] * 6)

    first = sampler(6)
    assert list(map(list, private.batch_plan(first))) == list(first)
    private.set_batch_plan(first, [[5], [0, 1]])
    assert list(first) == [[5], [0, 1]]
    settings = private.batch_settings
    assert settings(first) == settings(sampler(6)) != settings(sampler(9))


def test_the_default_store():
    store = torch.distributed.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        before = store.num_keys()
        default_store().set("key", "value")
        assert store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()
