"""No second copy, and nothing lingers."""

import gc
import json
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

from lowmem_ckpt import Checkpointer, DamagedCheckpointError, Pretrainer, install
from lowmem_ckpt.state.starting_settings import Start
from lowmem_ckpt.supported import torch_is_at_least
from tests.formats.test_files import CHANGES
from tests.state.test_handles import Nested
from tests.support import (
    MIB,
    Buffers,
    flip_bit,
    load,
    load_plainly,
    record_start,
    run_python,
    save,
    save_own,
    trained,
)
from tests.torch_versions import add_load_pre_hook

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SIZE = 128 * MIB


def memory(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def extra_memory(action):
    Path("/proc/self/clear_refs").write_text("5")
    start = memory("VmRSS")
    action()
    return memory("VmHWM") - start


def measure_all(folder):
    """Runs in a process of its own, where freed memory goes straight back to the system."""
    figures = {}

    def measure(name, loader=load, **recoverables):
        figures[name] = extra_memory(lambda: loader(folder, **recoverables))

    weight = torch.nn.Parameter(torch.ones(4096, SIZE // 4 // 4096))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW([weight], fused=torch_is_at_least("2.4"))
    optimizer.step()
    model = Buffers(weight=weight.data)
    layers = Buffers(**{f"b{n}": row.clone() for n, row in enumerate(weight.data.chunk(32))})
    nested = Nested(4096, SIZE // 4 // 4096)
    files = save(folder, model=model, optimizer=optimizer, layers=layers, nested=nested).paramfiles

    measure("save", lambda _, **objects: save_own(f"{folder}/own", **objects), optimizer=optimizer)
    measure("live", model=model, optimizer=optimizer)
    measure("speechbrain", load_plainly, optimizer=optimizer)
    measure("fresh", optimizer=torch.optim.AdamW([weight]))
    measure("cast", model=Buffers(weight=weight.data.bfloat16()))
    measure("transposed", model=Buffers(weight=weight.data.t().contiguous().t()))
    add_load_pre_hook(
        layers, lambda _, state, *rest: [float(value.sum()) for value in state.values()] and None
    )
    measure("hook_that_reads_all", layers=layers)
    measure("nested", nested=nested)
    transfer = Pretrainer(
        files["model"].parent, {"model": Buffers(weight=weight.data, new=weight[0].data)}
    )
    measure("transfer", lambda _: transfer.load_collected())
    base = torch.nn.ParameterDict({"weight": torch.nn.Parameter(weight.data.t(), False)})
    with install():
        skipping = Checkpointer(f"{folder}/skip", {"model": base}, frozen="skip")
    measure("skip", lambda _: (skipping.save_checkpoint(), skipping.recover_if_possible()))
    linking = Checkpointer(f"{folder}/link", {"model": model}, frozen="link")
    measure("link", lambda _: (linking.save_checkpoint(), linking.save_checkpoint()))
    CHANGES["deflated"](files["model"])
    measure("deflated", model=model)
    CHANGES["before_1_6"](files["model"])
    measure("before_1_6", model=model)
    half = Buffers(weight=weight.data.half())
    measure("small_buffer", model=half, options={"buffer_size": "1MiB"})
    print(json.dumps(figures))


def test_host_memory_does_not_grow_with_the_state(tmp_path):
    output = run_python("-m", "tests.test_memory", tmp_path, MALLOC_MMAP_THRESHOLD_="131072")
    figures = json.loads(output.splitlines()[-1])
    # The measurement can see a second copy.
    assert figures.pop("speechbrain") > 1.9 * SIZE
    assert 1.9 * SIZE < figures.pop("fresh") < 2 * SIZE + 48 * MIB
    assert figures.pop("small_buffer") < 4 * MIB
    assert max(figures.values()) < 48 * MIB, figures


def open_files(folder):
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return [entry for entry in (*links, *mapped) if str(folder) in entry]


def ours_and_tensors():
    return {
        id(obj): type(obj)
        for obj in gc.get_objects()
        if issubclass(type(obj), torch.Tensor) or "lowmem_ckpt" in str(type(obj).__module__)
    }


@pytest.mark.parametrize("is_damaged", [False, True])
def test_nothing_lingers_even_without_the_garbage_collector(tmp_path, is_damaged):
    model, optimizer = trained(width=400_000)
    path = save(tmp_path, model=model, optimizer=optimizer).paramfiles["optimizer"]
    if is_damaged:
        flip_bit(path, record_start(path, "data/1"))
    checkpointer = Checkpointer(tmp_path, {"model": model.double(), "optimizer": optimizer})
    checkpointer.list_checkpoints()  # Its own few attributes are made on first use.
    threads, failed = threading.active_count(), False
    gc.collect()
    gc.disable()
    try:
        before = ours_and_tensors()
        try:
            checkpointer.recover_if_possible()
        except DamagedCheckpointError:
            failed = True
        after = ours_and_tensors()
    finally:
        gc.enable()
    assert failed == is_damaged
    # An optimizer's starting settings are a few numbers, which live as long as it does.
    assert {kind for key, kind in after.items() if key not in before} <= {Start}
    assert open_files(tmp_path) == [] and threading.active_count() == threads


def test_a_file_is_closed_once_its_recoverable_is_done(tmp_path):
    model, optimizer = trained()
    save(tmp_path, model=model, optimizer=optimizer)
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda *_: seen.extend(open_files(tmp_path)))
    load(tmp_path, model=model, optimizer=optimizer)
    assert [Path(entry).name for entry in seen] == ["optimizer.ckpt"]


if __name__ == "__main__":
    measure_all(sys.argv[1])
