"""Imports torch, and forks a Python for each client of the socket on stdin: server.py OWNER."""

import contextlib
import fcntl
import gc
import importlib
import marshal
import multiprocessing
import os
import runpy
import signal
import site
import socket
import sys
import tempfile
import types

# The first optimizer imports dynamo, and SpeechBrain imports the last two.
PRELOADED = ("torch", "torch._dynamo", "torch.distributed.run", "scipy.stats", "torchaudio")
# Above the numbers of the files that a client passes on.
SPARE_NUMBERS = 512


def serve(owner):
    """Return a client's connection in the forked process. The server itself never returns."""
    listener, clients = socket.socket(fileno=os.dup(0)), {}
    address = listener.getsockname()
    listener.settimeout(0.02)
    while os.path.exists(address) and os.path.exists(f"/proc/{owner}"):
        with contextlib.suppress(TimeoutError):
            connection, _ = listener.accept()
            if not (pid := os.fork()):
                for other in (listener, *clients.values()):
                    other.close()
                return connection
            clients[pid] = connection
        while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with clients.pop(ended[0]) as connection, contextlib.suppress(OSError):
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def take_over(connection):
    """Get the client's files, environment and folder, and return its command."""
    with connection, connection.makefile("rb") as request:
        received = socket.recv_fds(connection, 1, SPARE_NUMBERS)[1]
        lifeline, *files = (fcntl.fcntl(n, fcntl.F_DUPFD_CLOEXEC, SPARE_NUMBERS) for n in received)
        for number in received:
            os.close(number)
        command, environment, folder, numbers = marshal.loads(request.read())
        # The client cannot pass on SIGKILL, so the system sends it when the client's pipe closes.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        connection.sendall(b"%d\n" % os.getpid())
    for file, number in zip(files, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return list(command)


def search_path():
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return list(dict.fromkeys(os.path.abspath(entry) for entry in entries if entry))


def start_anew(program, standard_path):
    sys.executable, tempfile.tempdir = program, None
    multiprocessing.set_executable(program)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.path[:] = [*search_path(), *standard_path]
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def run(command):
    sys.orig_argv = [sys.executable, *command]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    kind, target, *arguments = command if command[0].startswith("-") else ["--", *command]
    sys.argv = [target if kind == "--" else kind, *arguments]
    if kind == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)
    elif kind == "-c":
        sys.path.insert(0, "")
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        with open(target, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    del sys.path[0]
    standard_path = [entry for entry in sys.path if entry not in search_path()]
    program = os.path.abspath("python")
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module(name)
    gc.freeze()  # Or each collection, and the exit, would copy the inherited heap.
    gc.enable()
    command = take_over(serve(sys.argv[1]))
    start_anew(program, standard_path)
    run(command)
