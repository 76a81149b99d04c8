"""Hashes the values of live tensors, wherever each lies and whatever its strides."""

import hashlib
from collections.abc import Sequence

import torch

from lowmem_ckpt.streaming.contents import segment_of
from lowmem_ckpt.streaming.lanes import Lane, Lanes, run_batches
from lowmem_ckpt.streaming.options import thread_count
from lowmem_ckpt.streaming.segments import Batch, devices_of, fetch


def hash_each(tensors: Sequence[torch.Tensor], limit: int) -> list[bytes]:
    """Return the SHA-256 of each, in row-major order. None may have more than `limit` bytes."""
    digests = [b""] * len(tensors)

    def hash_one(number: int, lane: Lane) -> None:
        segment = segment_of(tensors[number])
        (view,) = fetch(Batch(0, [(segment, 0, segment.size)], segment.size), lane)
        with lane.turn.given_up:
            lane.wait_for_transfers()
            digests[number] = hashlib.sha256(view).digest()

    # Hashing is slower than any transfer, so nothing is pinned.
    lanes = Lanes(thread_count(), limit, limit, devices_of(tensors))
    run_batches(iter(range(len(tensors))), lanes, hash_one)
    return digests
