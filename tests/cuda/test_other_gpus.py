"""A context takes hundreds of MiB. With eight ranks, seven stray ones would fill rank 0's GPU."""

import pytest
import torch
from speechbrain.nnet.schedulers import ReduceLROnPlateau

from lowmem_ckpt import Checkpointer, Pretrainer, average_checkpoints, load_model
from tests.cuda.support import SECOND_GPU, counted, laid_out, save_as
from tests.support import assert_same, load, mlp, rezip, save

pytestmark = pytest.mark.stand_in


def assert_only_the_second_gpu_was_touched():
    assert counted("contexts") == 0b10


def as_if_from_the_first_gpu(checkpoint):
    def edit(records):
        (index,) = [name for name in records if name.endswith("data.pkl")]
        assert b"X\x03\0\0\0cpu" in records[index]
        return {**records, index: records[index].replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")}

    for path in checkpoint.paramfiles.values():
        rezip(path, edit)
    return checkpoint


def test_the_stand_in_notices_a_stray_context():
    torch.ones(1).to(SECOND_GPU)
    assert_only_the_second_gpu_was_touched()
    torch.cuda.synchronize()
    assert counted("contexts") == 0b11


@pytest.mark.parametrize("layout", ["contiguous", "transposed_with_gaps"])
@pytest.mark.parametrize("background", [False, True], ids=["now", "background"])
def test_saves_and_loads(tmp_path, format, background, layout):
    model = laid_out(layout, SECOND_GPU)
    options = {"format": format, "background": background, "frozen": "link"}
    checkpointer = Checkpointer(tmp_path, {"model": model}, **options)
    checkpointer.save_checkpoint()
    checkpointer.save_and_keep_only()
    checkpointer.recover_if_possible()
    load(tmp_path, model=laid_out(layout, SECOND_GPU, torch.bfloat16))
    assert_only_the_second_gpu_was_touched()


def test_a_resume_of_what_the_first_gpu_has_saved(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():  # Training would touch the current GPU, even on the CPU.
        moments = {name: torch.rand_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    as_if_from_the_first_gpu(save(tmp_path, model=model, optimizer=optimizer))
    model = mlp().to(SECOND_GPU)
    load(tmp_path, model=model, optimizer=torch.optim.AdamW(model.parameters()))
    assert_only_the_second_gpu_was_touched()


def test_a_scheduler_with_losses_from_the_first_gpu(tmp_path):
    saved, scheduler = ReduceLROnPlateau(), ReduceLROnPlateau()
    saved.losses = [torch.tensor(0.5)]
    as_if_from_the_first_gpu(save(tmp_path, scheduler=saved))
    torch.cuda.set_device(SECOND_GPU)
    load(tmp_path, scheduler=scheduler)
    assert scheduler.losses[0].device == SECOND_GPU
    assert_same(scheduler.losses, saved.losses)
    assert_only_the_second_gpu_was_touched()


def test_frozen_weights_that_are_skipped(tmp_path):
    model = mlp(3000).to(SECOND_GPU).requires_grad_(False)
    checkpointer = Checkpointer(tmp_path, {"model": model}, frozen="skip")
    checkpointer.save_checkpoint()
    checkpointer.recover_if_possible()
    assert_only_the_second_gpu_was_touched()


def test_a_transfer_and_an_average(tmp_path):
    checkpoint, model = as_if_from_the_first_gpu(save(tmp_path, model=mlp())), mlp().to(SECOND_GPU)
    Pretrainer(checkpoint.path, {"model": model}).load_collected()
    model.load_state_dict(average_checkpoints([checkpoint] * 2, "model"))
    assert_only_the_second_gpu_was_touched()


@pytest.mark.parametrize(
    "placement",
    [{"device_map": 1}, {"max_memory": {1: 200, "cpu": "1MB"}}, {"max_memory": {0: 0, 1: "1MB"}}],
    ids=["whole", "with the CPU", "no budget on the first"],
)
def test_load_model(tmp_path, format, placement):
    path = save_as(format, tmp_path, model=mlp()).paramfiles["model"]
    load_model(mlp().to("meta"), path, **placement)
    assert_only_the_second_gpu_was_touched()
