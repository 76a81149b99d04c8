"""Stands for the process that the server forks: client.py FOLDER OWNER ARGUMENT..."""

import contextlib
import fcntl
import itertools
import marshal
import os
import signal
import socket
import sys
import zlib

# These take effect as Python starts or torch is imported, so each setting has its own server.
READ_EARLY = ("LD_", "MALLOC_", "OMP_", "CUDA_", "STAND_IN_", "PYTHONHASHSEED")
FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def connect(folder, owner):
    settings = sorted(item for item in os.environ.items() if item[0].startswith(READ_EARLY))
    address = os.path.join(folder, str(zlib.crc32(repr(settings).encode())))
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            start_server(address, folder, owner)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def start_server(address, folder, owner):
    import subprocess

    # A `sitecustomize` is for the forked process to run.
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    entries = [e for e in entries if e and not os.path.exists(os.path.join(e, "sitecustomize.py"))]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        subprocess.Popen(
            [sys.executable, "-uB", os.path.join(os.path.dirname(__file__), "server.py"), owner],
            stdin=listener,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={**os.environ, "TMPDIR": folder, "PYTHONPATH": os.pathsep.join(entries)},
            start_new_session=True,
        )


def is_traced():
    with open("/proc/self/status") as status:
        return "TracerPid:\t0\n" not in status


def main(folder, owner, *arguments):
    command = tuple(itertools.dropwhile(("-u", "-B").__contains__, arguments))
    has_options = not command or (command[0][:1] == "-" and command[0] not in ("-c", "-m", "--"))
    if has_options or is_traced():
        os.execv(sys.executable, [sys.executable, *arguments])
    # One of those listed is that of the listing itself.
    files = [int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")]
    lifeline, _ = os.pipe()
    connection = connect(folder, owner)
    socket.send_fds(connection, [b"."], [lifeline, *files])
    connection.sendall(marshal.dumps((command, dict(os.environ), os.getcwd(), files)))
    connection.shutdown(socket.SHUT_WR)
    answers = connection.makefile()
    pid = int(answers.readline())

    def forward(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in FORWARDED:
        signal.signal(number, forward)
    status = int(answers.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
