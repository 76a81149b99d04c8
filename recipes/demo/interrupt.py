"""Kill a training process at a moment when its checkpoints are complete."""

import signal
import subprocess
import time
import zipfile
from pathlib import Path

TORCH_FILES = ("model.ckpt", "optimizer.ckpt")
TEXT_FILES = ("CKPT.yaml", "brain.ckpt", "counter.ckpt", "dataloader-TRAIN.ckpt")
POLL_SECONDS = 0.01


def kill_between_saves(process: subprocess.Popen, save_folder: Path) -> Path | None:
    """Send SIGKILL once there is a checkpoint and no save is under way.

    Returns the newest checkpoint, or None if the process ended by itself first.
    """
    while process.poll() is None:
        if _newest_if_all_complete(save_folder):
            # Look again with the process frozen, or a save could start just before the kill.
            process.send_signal(signal.SIGSTOP)
            time.sleep(POLL_SECONDS)
            if checkpoint := _newest_if_all_complete(save_folder):
                process.kill()
                return checkpoint if process.wait() == -signal.SIGKILL else None
            process.send_signal(signal.SIGCONT)
        time.sleep(POLL_SECONDS)
    return None


def _newest_if_all_complete(save_folder: Path) -> Path | None:
    checkpoints = sorted(save_folder.glob("CKPT*"))  # Their names are time stamps.
    return checkpoints[-1] if checkpoints and all(map(_is_complete, checkpoints)) else None


def _is_complete(checkpoint: Path) -> bool:
    try:
        texts_written = all((checkpoint / name).stat().st_size for name in TEXT_FILES)
    except FileNotFoundError:
        return False
    # A torch file is a zip, which is recognised by the last bytes written.
    return texts_written and all(zipfile.is_zipfile(checkpoint / name) for name in TORCH_FILES)
