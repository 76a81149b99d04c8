"""Three writers share a mirror, while they are killed and a fifth of all replies is lost.

After each round, every listed checkpoint is downloaded and compared. The exit status is 1 if one is
broken, or if one that was acknowledged has gone without a better one in its place. Needs Linux.
"""

import argparse
import contextlib
import datetime
import logging
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import lowmem_ckpt
from benchmarks import isolation
from benchmarks.buckets import servers
from benchmarks.buckets.proxy import LOSE_REPLY, Proxy

_WRITERS = 3
_LOST = 0.2
_SAVES = 2
_PATIENCE = 120
_SOON = datetime.timedelta(milliseconds=5)
# obstore's ten retries, without its long pauses.
_RETRIES = {"backoff": {"init_backoff": _SOON, "max_backoff": 4 * _SOON, "base": 2}}


def _state() -> dict[str, torch.nn.Module]:
    """Each checkpoint shares the parts of the frozen one with those before it."""
    state: dict[str, torch.nn.Module] = {"frozen": torch.nn.Linear(150, 150, bias=False)}
    state["model"] = torch.nn.Linear(150, 150, bias=False)
    return state


def _values(number: int) -> dict[str, float]:
    return {"frozen": -1.0, "model": float(number)}


def _checkpointer(folder: Path, endpoint: str, state: dict[str, torch.nn.Module]) -> Any:
    logging.disable()
    options = {**servers.options_for(endpoint), "retry_config": _RETRIES}
    return lowmem_ckpt.Checkpointer(folder, state, mirror="s3://soak/run", storage_options=options)


def _write(folder: Path, endpoint: str, first: int, seed: str, acknowledged: Any) -> None:
    """Keep the best and the latest, and besides reuse a name that is never pruned."""
    rng, state = random.Random(seed), _state()
    checkpointer = _checkpointer(folder, endpoint, state)
    for number in range(first, first + _SAVES):
        for name, value in _values(number).items():
            state[name].state_dict()["weight"].fill_(value)
        meta = {"number": number, "unixtime": time.time()}
        if rng.random() < 0.3:
            checkpointer.save_checkpoint(meta, name="named")
        else:
            # Now and then it is the best so far.
            meta["loss"] = rng.uniform(0, 20) - number
            is_scored = lambda checkpoint: "loss" in checkpoint.meta  # noqa: E731
            checkpointer.save_and_keep_only(meta, min_keys=["loss"], ckpt_predicate=is_scored)
        checkpointer.wait()
        acknowledged.send(meta)


def _check(folder: Path, endpoint: str) -> tuple[list[dict[str, Any]], int]:
    """Return the metas of those that are listed, and how many of them are broken."""
    state = _state()
    checkpointer = _checkpointer(folder, endpoint, state)
    listed, broken = checkpointer.list_checkpoints(), 0
    for checkpoint in listed:
        try:
            checkpointer.load_checkpoint(checkpoint)
            found = {name: m.state_dict()["weight"].unique().tolist() for name, m in state.items()}
            broken += found != {n: [v] for n, v in _values(checkpoint.meta["number"]).items()}
        except lowmem_ckpt.CheckpointError:
            broken += 1
    return [checkpoint.meta for checkpoint in listed], broken


def count_lost(acknowledged: list[dict[str, Any]], listed: list[dict[str, Any]]) -> int:
    """Each must be listed, or be outdone in all that the writers keep a checkpoint for."""

    def is_kept(meta: dict[str, Any]) -> bool:
        rivals = [other for other in listed if ("loss" in other) == ("loss" in meta)]
        return any(other["unixtime"] >= meta["unixtime"] for other in rivals) and any(
            other.get("loss", 0) <= meta.get("loss", 0) for other in rivals
        )

    return sum(not is_kept(meta) for meta in acknowledged)


def _round(
    number: int, folder: Path, proxy: Proxy, rng: random.Random, counts: Counter[str]
) -> list[dict[str, Any]]:
    """Return what was acknowledged. A kill comes with one of the round's requests."""
    context: Any = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    writers = []
    for writer in range(_WRITERS):
        if rng.random() < 0.5:  # It has come back on another machine.
            shutil.rmtree(folder / str(writer), ignore_errors=True)
        first = (number * _WRITERS + writer) * _SAVES
        arguments = folder / str(writer), proxy.endpoint, first, str(rng.random()), sender
        writers.append(context.Process(target=_write, args=arguments))
    moments = {rng.randrange(1, 50 * _WRITERS): w for w in writers if rng.random() < 0.6}

    def decide(_: object) -> str | None:
        if (victim := moments.pop(len(proxy.requests), None)) and victim.pid:
            victim.kill()
        return LOSE_REPLY if rng.random() < _LOST else None

    proxy.requests.clear()
    proxy.decide = decide
    for process in writers:
        process.start()
    for process in writers:
        process.join(_PATIENCE)
        counts[{0: "finished", -9: "killed"}.get(process.exitcode, "failed")] += 1
        process.kill()
    counts["requests"] += len(proxy.requests)
    counts["lost replies"] += sum(request.fate == LOSE_REPLY for request in proxy.requests)
    time.sleep(0.1)  # The store may still be acting on a killed writer's last request.
    return list(iter(lambda: receiver.poll() and receiver.recv(), False))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.buckets.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for the saves, kills and losses")
    parser.add_argument("--minio", metavar="PROGRAM", help="use MinIO, and not moto")
    options = parser.parse_args()
    isolation.preload(["obstore", "torch.utils.serialization", "lowmem_ckpt.dropin.checkpointer"])
    rng, counts, acknowledged = random.Random(options.seed), Counter[str](), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        server = servers.minio(options.minio, folder / "minio") if options.minio else servers.moto()
        proxy = stack.enter_context(Proxy(port := stack.enter_context(server)))
        (client := servers.client_for(port)).create_bucket(Bucket="soak")
        for number in tqdm(range(options.rounds), leave=False, disable=None):
            acknowledged += _round(number, folder, proxy, rng, counts)
            check = partial(_check, folder / "check", f"http://127.0.0.1:{port}")
            listed, broken = isolation.call(check)
            shutil.rmtree(folder / "check")
            counts.update(checked=len(listed), broken=broken, lost=count_lost(acknowledged, listed))
        left = client.list_objects_v2(Bucket="soak")["KeyCount"]
    counts.update({"acknowledged": len(acknowledged), "objects at the end": left, "failed": 0})
    print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
    return int(any(counts[fault] for fault in ("broken", "lost", "failed")))


if __name__ == "__main__":
    sys.exit(main())
