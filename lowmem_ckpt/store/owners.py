"""Names this process in a file, so that another can tell whether it still runs."""

import contextlib
import os
import socket
import sys

from lowmem_ckpt import storage
from lowmem_ckpt.storage.mounts import ask_kernel


def this_process() -> str:
    pid = str(os.getpid())
    return f"{socket.gethostname()} {pid} {_birth(pid)} {_system()}"


def host_of(owner: str) -> str:
    return owner.partition(" ")[0]


def has_ended(owner: str) -> bool | None:
    """None if that cannot be known from here. This process counts as ended: ask it first."""
    host, pid, birth, system = (*owner.split(" "), "", "", "")[:4]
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


def _birth(pid: str) -> str:
    """When a process started, which tells it from a later one of its number. Empty if unknown."""
    try:
        state, *fields = ask_kernel(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    except (IndexError, ValueError):
        return ""


def _system() -> str:
    """Containers and cloned machines may share a host name, and still not see each other."""
    system = ask_kernel("/proc/sys/kernel/random/boot_id").decode().strip()
    with contextlib.suppress(OSError):
        system += f"/{storage.at('/proc').status('/proc/self/ns/pid').inode}"
    return system
