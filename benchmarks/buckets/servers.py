"""Starts a store with S3's interface on localhost."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEY, SECRET, REGION = "local-key", "local-secret", "us-east-1"
_START_SECONDS = 60


def options_for(endpoint: str) -> dict[str, Any]:
    """Without keys, a client would look for a cloud's."""
    return {
        "endpoint": endpoint,
        "access_key_id": KEY,
        "secret_access_key": SECRET,
        "region": REGION,
    }


def client_for(port: int) -> Any:
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": REGION}
    return boto3.session.Session(**keys).client("s3", endpoint_url=f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def moto() -> Iterator[int]:
    """Yield its port."""
    port = _free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with _serving(command, port, {}):
        yield port


@contextlib.contextmanager
def minio(program: str, folder: Path) -> Iterator[int]:
    port = _free_port()
    addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{_free_port()}"]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    command = [program, "server", "--certs-dir", str(folder / "certs"), *addresses]
    with _serving([*command, str(folder / "data")], port, environment):
        yield port


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def _serving(command: list[str], port: int, environment: dict[str, str]) -> Iterator[None]:
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **environment}, **quiet) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"This has not started: {' '.join(command)}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
