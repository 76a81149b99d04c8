import torch

from lowmem_ckpt import Checkpointer
from tests.sharded.models import build, full, train
from tests.sharded.ranks import on_ranks
from tests.support import assert_same
from tests.torch_versions import needs_shards


def backwards(parameters, **options):
    return torch.optim.AdamW(list(parameters)[::-1], **options)


def resume_backwards(folder):
    saved = build()
    train(saved)
    Checkpointer(folder, saved).save_checkpoint()
    state = build(seed=1, make_optimizer=backwards)
    assert Checkpointer(folder, state).recover_if_possible()
    for each in (saved, state):
        train(each, range(2, 4))
    assert_same(full(state)["model"], full(saved)["model"])


@needs_shards
def test_shards_are_matched_by_name(tmp_path):
    on_ranks(2, resume_backwards, tmp_path)
