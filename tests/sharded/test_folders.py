"""Sharded folders as files: beside plain DCP, in slices, and with bad content."""

import contextlib
import dataclasses
import os
import pickle
import random
import shutil

import pytest

pytest.importorskip("torch", "2.6")

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from lowmem_ckpt import CheckpointError, DamagedCheckpointError, UnsafeCheckpointError
from lowmem_ckpt.formats.dcp.index import FlatState
from lowmem_ckpt.formats.dcp.plugin import write_sharded
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.streaming.options import StreamOptions
from tests.sharded.ranks import on_ranks
from tests.support import assert_same, flip_bit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")

PLACEMENTS = {
    "rows": [Shard(0), Shard(0)],
    "grid": [Shard(2), Shard(1)],
    "half": [Replicate(), Shard(1)],
    "one_row": [Shard(0), Shard(0)],
    "nothing": [Shard(0), Replicate()],
    "scalar": [Replicate(), Replicate()],
}


def example():
    torch.manual_seed(1)
    state = {
        "rows": torch.randn(7, 3),
        "grid": torch.randn(3, 5, 1 + 2 * 3).to(torch.bfloat16),
        "half": torch.randint(100, (2, 9)),
        "one_row": torch.randn(1, 4).to(torch.float8_e4m3fn).view(torch.uint8),
        "nothing": torch.zeros(0, 2),
        "scalar": torch.tensor(2.5),
        "strided": torch.randn(4, 6).t()[::2],
        "nested": {"list": [torch.ones(2), "text"], "betas": (0.9, None), "sizes": [1, 2]},
    }
    return {**state, "tied": state["rows"]}


def save_both_ways(root):
    mesh = init_device_mesh("cpu", (2, 2))
    state = example()
    for key, placements in PLACEMENTS.items():
        state[key] = distribute_tensor(state[key], mesh, placements)
    state["tied"] = state["rows"].detach()
    write_sharded(FlatState(state), root / "ours", StreamOptions(buffer_size=256))
    dcp.save(state, checkpoint_id=root / "plain")

    empty = {key: torch.empty_like(state[key]) for key in [*PLACEMENTS, "tied"]}
    dcp.load(empty, checkpoint_id=root / "ours")
    for key, tensor in empty.items():
        assert_same(tensor.to_local(), state[key].to_local())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    on_ranks(4, save_both_ways, root)
    return root


@pytest.fixture(params=["ours", "plain"])
def folder(request, saved, tmp_path):
    return shutil.copytree(saved / request.param, tmp_path / "model.ckpt")


@pytest.fixture
def ours(saved, tmp_path):
    return shutil.copytree(saved / "ours", tmp_path / "model.ckpt")


def opened(folder, **options):
    return contextlib.closing(TensorFile(folder, StreamOptions(**options)))


def read_all(folder):
    with opened(folder) as file:
        file.verify()
        return file.load(file.index)


def test_a_folder_reads_as_the_whole_state(folder):
    assert_same(read_all(folder), example())


def test_plain_dcp_converts_ours(ours, tmp_path):
    dcp_to_torch_save(ours, tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), example())


def test_tied_tensors_are_stored_once(ours):
    with opened(ours) as file:
        assert file.index["tied"].identity == file.index["rows"].identity
    data = b"".join(path.read_bytes() for path in ours.glob("*.distcp"))
    assert data.count(example()["rows"][0].numpy().tobytes()) == 1


def test_any_view_can_be_read(folder):
    rng, whole = random.Random(0), example()["grid"]
    with opened(folder, buffer_size=64) as file:
        for _ in range(150):
            shape = [rng.randint(1, rng.choice([3, 40])) for _ in range(rng.randint(0, 3))]
            stride = [rng.choice([0, 1, 1, 2, 7, 7, 35]) for _ in shape]
            room = whole.numel() - sum(
                (n - 1) * step for n, step in zip(shape, stride, strict=True)
            )
            if room > 0 and torch.Size(shape).numel() < 200:
                view = {
                    "shape": tuple(shape),
                    "stride": tuple(stride),
                    "offset": rng.randrange(room),
                }
                target = torch.empty(shape)
                file.fill([(dataclasses.replace(file.index["grid"], **view), target)])
                assert_same(target, whole.as_strided(*view.values()).float())
        pieces = [chunk.clone() for chunk in file.chunks(file.index["grid"], 11)]
        assert_same(torch.cat(pieces), whole.flatten())


def test_a_flipped_bit_names_the_file_and_the_tensor(folder):
    row = example()["rows"][6].numpy().tobytes()
    (path,) = [path for path in folder.glob("*.distcp") if row in path.read_bytes()]
    flip_bit(path, path.read_bytes().index(row))
    for read in (lambda file: file.load(file.index), TensorFile.verify):
        with opened(folder) as file, pytest.raises(DamagedCheckpointError) as caught:
            read(file)
        assert f"{path} is damaged: the data of 'rows' fails its CRC32" in str(caught.value)


def test_no_flipped_bit_of_ours_goes_into_the_state(ours):
    rng = random.Random(0)
    for path in sorted(ours.iterdir()):
        for offset in rng.sample(range(path.stat().st_size), 12):
            flip_bit(path, offset)
            try:
                state = read_all(ours)
            except CheckpointError:
                pass
            else:  # A zip's padding has no checksum, and another id makes it plain DCP's folder.
                assert path.suffix != ".distcp"
                assert_same(state, example())
            flip_bit(path, offset)


def test_any_plain_metadata_gives_a_state_or_an_error_of_ours(saved, tmp_path):
    rng, folder = random.Random(0), shutil.copytree(saved / "plain", tmp_path / "plain")
    original, refused = (folder / ".metadata").read_bytes(), 0
    for _ in range(200):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (folder / ".metadata").write_bytes(data)
        try:
            with opened(folder) as file:
                file.verify()
        except CheckpointError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("fault", ["is missing", "is cut short"])
def test_a_lost_or_short_shard_shows_at_once(folder, fault):
    path = folder / "__2_0.distcp"
    path.unlink() if fault == "is missing" else os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(DamagedCheckpointError, match=f"__2_0.distcp.* {fault}"):
        TensorFile(folder, StreamOptions())


class Maker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_metadata_runs_no_code(folder, tmp_path):
    (folder / ".metadata").write_bytes(pickle.dumps(Maker(tmp_path / "made")))
    with pytest.raises(UnsafeCheckpointError, match=r"\.metadata was refused: .*mkdir"):
        read_all(folder)
    assert not (tmp_path / "made").exists()


def test_a_value_runs_no_code(tmp_path):
    dcp.save({"value": Maker(tmp_path / "made")}, checkpoint_id=tmp_path / "plain")
    with pytest.raises(UnsafeCheckpointError, match="mkdir"):
        read_all(tmp_path / "plain")
    assert not (tmp_path / "made").exists()


def leave_the_folder(metadata):
    for info in metadata.storage_data.values():
        info.relative_path = f"../plain/{info.relative_path}"


def drop_a_chunk(metadata):
    metadata.state_dict_metadata["rows"].chunks.pop(0)


def repeat_a_chunk(metadata):
    chunks = metadata.state_dict_metadata["rows"].chunks
    assert chunks[0].sizes == chunks[1].sizes
    chunks[0] = chunks[1]


def change_the_dtype(metadata):
    metadata.state_dict_metadata["rows"].properties.dtype = torch.int32


def compress(metadata):
    next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.zstd/1"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (leave_the_folder, "no file inside it"),
        (drop_a_chunk, "overlap or leave a gap"),
        (repeat_a_chunk, "overlap or leave a gap"),
        (change_the_dtype, "is not what .metadata says"),
        (compress, "cannot be streamed"),
    ],
)
def test_wrong_metadata_is_refused(saved, tmp_path, edit, message):
    folder = shutil.copytree(saved / "plain", tmp_path / "plain")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match=message):
        read_all(folder)


@pytest.mark.parametrize("name", [".metadata", "shards.index"])
def test_either_index_will_do(ours, name):
    (ours / name).unlink()
    assert_same(read_all(ours), example())


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_plain_dcp_may_write_over_ours(ours):
    dcp.save({"new": torch.arange(3)}, checkpoint_id=ours)
    assert_same(read_all(ours), {"new": torch.arange(3)})


def test_few_files_are_open_however_many_there_are(tmp_path):
    state = {str(number): torch.full((2,), number) for number in range(100)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, False, sync_files=False))
    before = len(os.listdir("/dev/fd"))
    with opened(tmp_path) as file:
        assert_same(file.load(file.index), state)
        assert len(os.listdir("/dev/fd")) < before + 40
    assert len(os.listdir("/dev/fd")) == before
