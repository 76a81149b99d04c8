"""torch rounds each pinned allocation up, and keeps it for good. All of that counts."""

import pytest
import torch

from lowmem_ckpt import Checkpointer, load_model
from tests.cuda.support import GPU, SECOND_GPU, counted, report_cores
from tests.support import MIB, Buffers

pytestmark = pytest.mark.stand_in


def weights(size, dtype=torch.float32, device=GPU):
    square = torch.ones(int((size / 8) ** 0.5), int((size / 8) ** 0.5), dtype=dtype).to(device)
    return Buffers(plain=square.clone(), transposed=square.t(), small=torch.ones(9).to(GPU))


@pytest.mark.parametrize("cores, budget", [(16, 32 * MIB), (16, 5_000_000), (3, 24 * MIB)])
def test_a_save_and_a_load_with_casts_stay_within_the_budget(
    tmp_path, monkeypatch, format, cores, budget
):
    report_cores(monkeypatch, cores)
    checkpointer = Checkpointer(tmp_path, buffer_size=budget, format=format)
    checkpointer.add_recoverable("model", weights(1.5 * budget))
    checkpointer.save_checkpoint()
    checkpointer.add_recoverable("model", weights(1.5 * budget, torch.bfloat16))
    checkpointer.recover_if_possible()
    assert 0 < counted("peak_pinned_bytes") <= budget


def test_calls_of_many_sizes_and_kinds_stay_within_one_budget(tmp_path, monkeypatch):
    report_cores(monkeypatch, 16)
    kinds = [{}, {"background": True}, {"format": "safetensors"}, {"frozen": "link"}]
    for step in range(12):
        model = weights(12 * MIB >> step, device=SECOND_GPU if step % 3 else GPU)
        options = {"buffer_size": 8 * MIB, **kinds[step % len(kinds)]}
        checkpointer = Checkpointer(tmp_path / str(step), {"model": model}, **options)
        checkpointer.save_checkpoint()
        checkpointer.save_checkpoint()
        checkpointer.recover_if_possible()
    assert 0 < counted("peak_pinned_bytes") <= 8 * MIB


def test_load_model_reuses_the_buffers_of_a_checkpointer(tmp_path, monkeypatch):
    report_cores(monkeypatch, 16)
    model = weights(36 * MIB)
    load_model(
        model, Checkpointer(tmp_path, {"model": model}).save_checkpoint().paramfiles["model"]
    )
    assert 0 < counted("peak_pinned_bytes") <= 32 * MIB
