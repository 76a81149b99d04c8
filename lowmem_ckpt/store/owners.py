"""Names this process in a file, so that another can tell whether it still runs."""

import contextlib
import os
import socket
import sys
import time

from lowmem_ckpt import storage
from lowmem_ckpt.storage.mounts import ask_kernel


def this_process() -> str:
    pid = str(os.getpid())
    return f"{socket.gethostname()} {pid} {_birth(pid)} {_system()}"


def shares_locks(owner: str, unixtime: float) -> bool:
    """Whether its locks show here even on a mount that keeps them within one machine.

    `unixtime` is a moment at which it ran.
    """
    host, _, _, system = _fields(owner)
    if host != socket.gethostname():
        return False
    # Another boot is this machine before a restart, or a clone that runs beside it.
    return system.partition("/")[0] in ("", _boot()) or unixtime < _boot_time()


def has_ended(owner: str) -> bool | None:
    """None if that cannot be known from here. This process counts as ended: ask it first."""
    host, pid, birth, system = _fields(owner)
    is_here = host == socket.gethostname() and system in ("", _system())
    if sys.platform == "win32" or not (is_here and pid.isdigit()):
        return None
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except OSError:
        pass  # It is another user's.
    if int(pid) == os.getpid():
        return True
    return False if birth and birth == _birth(pid) else None


def _fields(owner: str) -> list[str]:
    return [*owner.split(" "), "", "", ""][:4]


def _birth(pid: str) -> str:
    """When a process started, which tells it from a later one of its number. Empty if unknown."""
    try:
        state, *fields = ask_kernel(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    except (IndexError, ValueError):
        return ""


def _system() -> str:
    """Containers and cloned machines may share a host name, and still not see each other."""
    system = _boot()
    with contextlib.suppress(OSError):
        system += f"/{storage.at('/proc').status('/proc/self/ns/pid').inode}"
    return system


def _boot() -> str:
    return ask_kernel("/proc/sys/kernel/random/boot_id").decode().strip()


def _boot_time() -> float:
    uptime = ask_kernel("/proc/uptime").split()
    return time.time() - float(uptime[0]) if uptime else 0
