"""Ways to get a model into a bucket and back. The environment has the endpoint and the keys."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lowmem_ckpt
from benchmarks.results import OURS

# Takes the model, a URL, and an empty local folder.
Move = Callable[[torch.nn.Module, str, Path], object]

IMPORTS = (
    "obstore", "s3fs", "torchsnapshot", "torch.distributed.checkpoint._fsspec_filesystem",
    "lowmem_ckpt.dropin.checkpointer", "lowmem_ckpt.models.load",
)  # fmt: skip


class Contender(NamedTuple):
    save: Move
    load: Move
    # Before the clock of the save starts.
    prepare: Move = lambda model, url, folder: None


def mirrored(model: torch.nn.Module, url: str | None, folder: Path) -> Any:
    return lowmem_ckpt.Checkpointer(folder, {"model": model}, mirror=url)


def _save_and_upload(model: torch.nn.Module, url: str, folder: Path) -> None:
    checkpointer = mirrored(model, url, folder)
    checkpointer.save_checkpoint(name="benchmark")
    checkpointer.wait()


def _save_locally(model: torch.nn.Module, url: str, folder: Path) -> None:
    mirrored(model, None, folder).save_checkpoint(name="benchmark")


def _upload(model: torch.nn.Module, url: str, folder: Path) -> None:
    checkpointer = lowmem_ckpt.Checkpointer(folder, {}, mirror=url)
    checkpointer.recover_if_possible()  # It loads nothing, and uploads what the mirror lacks.
    checkpointer.wait()


def _resume(model: torch.nn.Module, url: str, folder: Path) -> None:
    mirrored(model, url, folder).recover_if_possible()


def _stream(model: torch.nn.Module, url: str, folder: Path) -> None:
    lowmem_ckpt.load_model(model, f"{url}/CKPT+benchmark")


def _torch_save(model: torch.nn.Module, url: str, folder: Path) -> None:
    import s3fs

    with s3fs.S3FileSystem().open(f"{url}/model.pt", "wb") as file:
        torch.save(model.state_dict(), file)


def _torch_load(model: torch.nn.Module, url: str, folder: Path) -> None:
    import s3fs

    with s3fs.S3FileSystem().open(f"{url}/model.pt", "rb") as file:
        model.load_state_dict(torch.load(file))


def _dcp_save(model: torch.nn.Module, url: str, folder: Path) -> None:
    from torch.distributed.checkpoint import save
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    save(model.state_dict(), storage_writer=FsspecWriter(url, sync_files=False), no_dist=True)


def _dcp_load(model: torch.nn.Module, url: str, folder: Path) -> None:
    from torch.distributed.checkpoint import load
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    load(model.state_dict(), storage_reader=FsspecReader(url), no_dist=True)


def _take_snapshot(model: torch.nn.Module, url: str, folder: Path) -> None:
    from torchsnapshot import Snapshot

    Snapshot.take(url, {"model": model})


def _restore_snapshot(model: torch.nn.Module, url: str, folder: Path) -> None:
    from torchsnapshot import Snapshot

    Snapshot(url).restore({"model": model})


PEERS = {
    "torch through s3fs": Contender(_torch_save, _torch_load),
    "DCP through s3fs": Contender(_dcp_save, _dcp_load),
    "TorchSnapshot": Contender(_take_snapshot, _restore_snapshot),
}
WITH_DISK = f"{OURS}, by way of the disk"
WITHOUT_DISK = f"{OURS}, the transfer alone"
CONTENDERS = {
    WITH_DISK: Contender(_save_and_upload, _resume),
    WITHOUT_DISK: Contender(_upload, _stream, _save_locally),
    **PEERS,
}
