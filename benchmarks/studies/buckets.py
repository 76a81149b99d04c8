"""A model goes to MinIO and back, with and without latency. `minio` has to be on the path."""

import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import isolation, markdown, stopwatch, values
from benchmarks.buckets import servers
from benchmarks.buckets.contenders import CONTENDERS, IMPORTS, PEERS, mirrored
from benchmarks.buckets.proxy import Proxy
from benchmarks.results import MIB, Measurement, Outcome, Skipped
from benchmarks.runner import Settings
from benchmarks.studies import Study
from benchmarks.targets import HOST_ALLOWANCE, MET, MISSED, NOT_MEASURED, Verdict
from benchmarks.workloads import TINY, WEIGHTS

_BUCKET = "benchmark"
_FACTOR = 0.25
_LATENCIES = (0, 30)
_DIRECTIONS = ("upload", "restore")
_LISTED = 1000
# A save's time varies by more than a mirror could add, so this much counts as no longer.
_STALL_TOLERANCE = 1.05

_verdict = partial(Verdict, "buckets")


@dataclass
class _Transfer(Outcome):
    # Of the round with the most. They are counted only where the proxy adds latency.
    requests: int = 0
    nbytes: int = 0


@dataclass
class _Bench:
    settings: Settings
    work_dir: Path
    port: int
    proxy: Proxy
    client: Any
    transfers: dict[tuple[int, str, str], _Transfer] = field(default_factory=dict)

    def call(self, latency: int, function: Any, *args: Any) -> Any:
        """In a process of its own, with an empty folder as its last argument."""
        self.proxy.latency = latency / 1000
        endpoint = self.proxy.endpoint if latency else f"http://127.0.0.1:{self.port}"
        with tempfile.TemporaryDirectory(dir=self.work_dir) as folder:
            return isolation.call(partial(_with_endpoint, endpoint, function, *args, Path(folder)))

    def empty_bucket(self) -> None:
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=_BUCKET):
            if keys := [{"Key": entry["Key"]} for entry in page.get("Contents", ())]:
                self.client.delete_objects(Bucket=_BUCKET, Delete={"Objects": keys})
        os.sync()


def run(settings: Settings, work_dir: Path) -> Study:
    if not (program := shutil.which("minio")):
        raise Skipped("minio is not on the path (conda-forge has it as minio-server)")
    isolation.preload(IMPORTS)
    scale = _FACTOR * settings.scale
    size, count = isolation.call(partial(WEIGHTS.size, scale))
    with servers.minio(program, work_dir / "minio") as port, Proxy(port) as proxy:
        bench = _Bench(settings, work_dir, port, proxy, servers.client_for(port))
        bench.client.create_bucket(Bucket=_BUCKET)
        for latency in _LATENCIES:
            _race(bench, latency, scale)
        stalls = _stalls(bench, scale)
        listing = _listing(bench, max(2, round(_LISTED * min(1, settings.scale))))
    columns = [(latency, way) for latency in _LATENCIES for way in _DIRECTIONS]
    rows = [[n, *(_cell(bench.transfers[(*column, n)]) for column in columns)] for n in CONTENDERS]
    table = markdown.table(["", *(f"{way}, {ms} ms" for ms, way in columns)], rows)
    others = [_stall_verdict(*stalls), listing]
    text = (
        f"## Buckets\n\n{size / MIB:,.0f} MiB in {count} tensors, on MinIO. Each cell has the best "
        f"time and the worst host memory, and with latency the number of requests.\n\n{table}"
    )
    data = {" ".join(map(str, key)): asdict(found) for key, found in bench.transfers.items()}
    return Study(text, [*_verdicts(bench.transfers, size), *others], data)


def _with_endpoint(endpoint: str, function: Any, *args: Any) -> Any:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    logging.disable(logging.WARNING)  # Each restore adopts a run.
    options = {**servers.options_for(endpoint), "endpoint_url": endpoint}
    os.environ.update({f"AWS_{name.upper()}": value for name, value in options.items()})
    return function(*args)


def _race(bench: _Bench, latency: int, scale: float) -> None:
    names = list(CONTENDERS)
    for number in range(bench.settings.rounds):
        # Rotated, so that nobody is always first.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            for way in _DIRECTIONS:
                found = bench.transfers.setdefault((latency, way, name), _Transfer())
                bench.proxy.requests.clear()
                try:
                    found.rounds.append(taken := bench.call(latency, _measure, name, way, scale))
                    print(f"{way}, {latency} ms, {name}: {taken.seconds:.3f} s", file=sys.stderr)
                except Skipped as reason:
                    found.skipped = str(reason)
                except isolation.Failed as error:
                    found.error = str(error)
                requests = [r for r in bench.proxy.requests if "warm-up" not in r.path]
                found.requests = max(found.requests, len(requests))
                found.nbytes = max(found.nbytes, sum(r.sent + r.received for r in requests))
                os.sync()
            bench.empty_bucket()


def _measure(name: str, way: str, scale: float, folder: Path) -> Measurement:
    contender, is_upload = CONTENDERS[name], way == "upload"
    move = contender.save if is_upload else contender.load
    # A tiny one first, so that nobody's lazy imports count as time or memory.
    for workload, label in ((TINY, "warm-up"), (WEIGHTS, "run")):
        state = workload.source(scale) if is_upload else workload.target(scale, "cpu", False)
        arguments = state.model, f"s3://{_BUCKET}/{label}", folder / label
        if is_upload:
            contender.prepare(*arguments)
        taken = stopwatch.measure(partial(move, *arguments), "cpu", workload.bytes_at(scale))
    if not is_upload:
        found = state.fingerprints()
        taken.wrong_values = values.differences(WEIGHTS.source(scale).fingerprints(), found)
    return taken


def _stalls(bench: _Bench, scale: float) -> tuple[float, float]:
    """Return the best times without a mirror and with one."""
    times: dict[str | None, list[float]] = {None: [], f"s3://{_BUCKET}/run": []}
    for _ in range(bench.settings.rounds):
        for url in times:
            times[url] += bench.call(_LATENCIES[-1], _time_saves, url, scale)
            bench.empty_bucket()
    without, with_mirror = map(min, times.values())
    return without, with_mirror


def _time_saves(url: str | None, scale: float, folder: Path) -> list[float]:
    model = WEIGHTS.source(scale).model
    checkpointer, times = mirrored(model, url, folder), []
    for _ in range(4):
        for tensor in model.state_dict().values():
            tensor.add_(1)
        started = time.perf_counter()
        checkpointer.save_and_keep_only()
        times.append(time.perf_counter() - started)
        checkpointer.wait()
        os.sync()
    return times[1:]  # The first has nothing to delete.


def _stall_verdict(without: float, with_mirror: float) -> Verdict:
    return _verdict(
        "a local save stalls no longer with a mirror",
        MET if with_mirror <= _STALL_TOLERANCE * without else MISSED,
        f"{with_mirror:.3f} s against {without:.3f} s",
    )


def _listing(bench: _Bench, count: int) -> Verdict:
    bench.call(0, _mirror_many, count)
    bench.proxy.requests.clear()
    found, seconds = bench.call(_LATENCIES[-1], _time_listing)
    requests = bench.proxy.requests
    of_data = sum("/_mirror/data" in request.path for request in requests)
    return _verdict(
        f"listing {count:,} mirrored checkpoints downloads no tensor data",
        MET if (found, of_data) == (count, 0) else MISSED,
        f"{found:,} listed in {seconds:.2f} s, by {len(requests):,} requests, {of_data} of them "
        f"for data, and {sum(request.received for request in requests) / MIB:.1f} MiB",
    )


def _mirror_many(count: int, folder: Path) -> None:
    checkpointer = mirrored(TINY.source(1).model, f"s3://{_BUCKET}/many", folder)
    for number in range(count):
        checkpointer.save_checkpoint({"number": number, "unixtime": number})
    checkpointer.wait()


def _time_listing(folder: Path) -> tuple[int, float]:
    checkpointer = mirrored(TINY.source(1).model, f"s3://{_BUCKET}/many", folder)
    started = time.perf_counter()
    return len(checkpointer.list_checkpoints()), time.perf_counter() - started


def _cell(found: _Transfer) -> str:
    if found.problem:
        return found.problem
    requests = f", {found.requests}" if found.requests else ""
    return f"{found.seconds:.2f} s, {found.worst('host_peak') / MIB:,.0f} MiB{requests}"


def _verdicts(transfers: dict[tuple[int, str, str], _Transfer], size: int) -> Iterator[Verdict]:
    for (latency, way, name), ours in transfers.items():
        if name in PEERS:
            continue
        label = f"{way}, {latency} ms, {name.partition(', ')[2]}"
        if ours.problem:
            yield _verdict(label, NOT_MEASURED if ours.skipped else MISSED, ours.problem)
            continue
        for peer_name in PEERS:
            target, peer = f"{label}: ahead of {peer_name}", transfers[latency, way, peer_name]
            if peer.problem:
                yield _verdict(target, NOT_MEASURED, peer.problem)
            else:
                figures = f"{ours.seconds:.2f} s against {peer.seconds:.2f} s"
                yield _verdict(target, MET if ours.seconds < peer.seconds else MISSED, figures)
        limits = {"MiB on the host": (ours.worst("host_peak") / MIB, HOST_ALLOWANCE / MIB)}
        if latency:
            limits["requests"] = ours.requests, size / (8 * MIB) + 12
            limits["times its bytes"] = ours.nbytes / size, 1.02
        for unit, (figure, limit) in limits.items():
            status = MET if figure <= limit else MISSED
            yield _verdict(f"{label}: at most {limit:.4g} {unit}", status, f"{figure:.4g}")
