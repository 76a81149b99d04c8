import os
import sys
import time

import pytest

from lowmem_ckpt import Checkpointer
from lowmem_ckpt.dropin import progress
from tests.support import mlp

termios = pytest.importorskip("termios")


def save_and_load(folder, pause):
    checkpointer = Checkpointer(folder, {"model": mlp(5000)})
    checkpointer.add_recoverable(
        "slow",
        None,
        lambda *_: time.sleep(pause),
        lambda _, path: (path.touch(), time.sleep(pause)),
    )
    checkpointer.save_checkpoint()
    checkpointer.recover_if_possible()


def on_a_terminal(monkeypatch, action):
    import fcntl
    import struct

    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        action()
        print("end", file=stream, flush=True)
        shown = b""
        while not shown.endswith(b"end\r\n"):
            shown += os.read(screen, 65536)
    os.close(screen)
    return shown.decode().removesuffix("end\r\n")


def test_a_quick_save_or_load_shows_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60)
    assert on_a_terminal(monkeypatch, lambda: save_and_load(tmp_path, 0)) == ""


@pytest.mark.parametrize("rank", [None, "0", "1"])
def test_a_slow_one_shows_a_bar_on_the_main_process(tmp_path, monkeypatch, rank):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    if rank:
        monkeypatch.setenv("RANK", rank)
    shown = on_a_terminal(monkeypatch, lambda: save_and_load(tmp_path, 0.5))
    if rank == "1":
        assert shown == ""
    else:
        assert "Saving checkpoint: 100%" in shown and "Loading checkpoint:  99%" in shown


def test_a_log_file_gets_no_bar(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    save_and_load(tmp_path, 0.2)
    assert capfd.readouterr().err == ""
