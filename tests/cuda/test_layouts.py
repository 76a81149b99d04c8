"""Views that the device cannot send or receive as they are."""

import pytest
import torch
from safetensors.torch import load_file

from tests.cuda.support import GPU, counted, device_memory, report_cores, save_as
from tests.support import Buffers, assert_same, load, save

LAZY = {"conjugate": lambda numbers: numbers.conj(), "negated": lambda numbers: numbers.conj().imag}


@pytest.mark.parametrize("kind", LAZY)
def test_a_lazy_sign_is_applied_on_the_host(tmp_path, kind):
    saved, other = torch.randn(2, 300, 70, dtype=torch.complex64)
    source, target = (Buffers(values=LAZY[kind](numbers.to(GPU))) for numbers in (saved, other))
    memory = target.values._base
    with device_memory() as used:
        path = save_as("safetensors", tmp_path, model=source).paramfiles["model"]
        load(tmp_path, {"buffer_size": "100KiB"}, model=target)
    assert used.peak == 0
    assert_same(load_file(path)["values"], LAZY[kind](saved))
    LAZY[kind](other).copy_(LAZY[kind](saved))
    assert_same(memory.cpu().view(other.dtype).view(other.shape), other)


@pytest.mark.stand_in
def test_a_transposed_matrix_crosses_the_link_in_few_transfers(tmp_path, monkeypatch):
    report_cores(monkeypatch, 16)
    saved, model = (
        Buffers(a=torch.randn(2000, 2500)),
        Buffers(a=torch.zeros(2500, 2000).to(GPU).t()),
    )
    save(tmp_path, model=saved)
    copies, crossed = counted("copies"), counted("asynchronous_bytes")
    load(tmp_path, model=model)
    # It takes two pieces, which make four blocks. Each goes down and up again, in two windows.
    assert counted("copies") - copies <= 16
    assert counted("asynchronous_bytes") - crossed <= 8 * saved.a.nbytes
    assert_same(model.a, saved.a)
