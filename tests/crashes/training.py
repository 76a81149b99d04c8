"""A small training state in which every part tells the step that it is from."""

import os
import shutil

import torch
from speechbrain.utils.epoch_loop import EpochCounter

import lowmem_ckpt
from lowmem_ckpt import storage
from tests.support import PlainCheckpointer

# Timestamps, and one name that every save reuses.
NAMES = (None, "latest")


def save_notes(notes, path):
    path.write_text(str(notes["text"]))
    storage.at(path).make_folder(path.parent / "more")
    with open(path.parent / "more" / "extra.bin", "wb") as file:
        file.write(b"%d" % notes["extra"])


def load_notes(notes, path, end_of_epoch, device=None):
    notes["text"] = int(path.read_text())
    notes["extra"] = int((path.parent / "more" / "extra.bin").read_bytes())


class Training:
    """Without a step, it is as a fresh process has it."""

    def __init__(self, root, step=None, kind=None):
        self.model = torch.nn.Linear(3, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.counter = EpochCounter(10**6)
        self.notes = {"text": None, "extra": None}
        self.checkpointer = (kind or lowmem_ckpt.Checkpointer)(
            root,
            {name: getattr(self, name) for name in ("model", "counter", "notes", "optimizer")},
            custom_load_hooks={"notes": load_notes},
            custom_save_hooks={"notes": save_notes},
        )
        if step is not None:
            self.go_to(step)

    def go_to(self, step):
        self.step = self.counter.current = step
        self.notes.update(text=step, extra=step)
        for parameter in self.model.parameters():
            parameter.data.fill_(step)
            self.optimizer.state[parameter]["momentum_buffer"] = parameter.detach().clone()

    def save(self, name=None):
        return self.checkpointer.save_checkpoint({"step": self.step}, name=name)

    def prune(self):
        """Keep the latest, and the first as the best."""
        self.checkpointer.delete_checkpoints(min_keys=["step"])

    def resume(self):
        """Return the step, or None if there is no checkpoint. All parts must be from that step."""
        checkpoint = self.checkpointer.recover_if_possible()
        if checkpoint is None:
            return None
        parameters = list(self.model.parameters())
        tensors = [*parameters, *(self.optimizer.state[p]["momentum_buffer"] for p in parameters)]
        values = {value for tensor in tensors for value in tensor.flatten().tolist()}
        values |= {self.counter.current, *self.notes.values()}
        assert values == {checkpoint.meta["step"]}, f"{checkpoint.path} gave a mixed state"
        return checkpoint.meta["step"]


def make_history(root, name):
    """Step 0 is the best, step 1 is due for pruning, and step 2 is the latest."""
    for step in range(3):
        Training(root, step).save(name if step == 2 else None)


def resumed_step(root):
    """The step that we and plain SpeechBrain both resume from. No listed checkpoint is partial."""
    plain = Training(root, kind=PlainCheckpointer)
    for checkpoint in plain.checkpointer.list_checkpoints():
        assert contents(checkpoint.path).keys() == _FILES, checkpoint.path
    step = Training(root).resume()
    assert plain.resume() == step
    return step


_FILES = {
    "CKPT.yaml", "MANIFEST.json", "model.ckpt", "counter.ckpt", "notes.ckpt", "optimizer.ckpt",
    "more", "more/extra.bin",
}  # fmt: skip


def listed_steps(root):
    return sorted(c.meta["step"] for c in Training(root).checkpointer.list_checkpoints())


def leftovers(root):
    """All that is not a checkpoint under the name that its save gave it."""
    listed = {c.path.name for c in Training(root).checkpointer.list_checkpoints()}
    return sorted(name for name in os.listdir(root) if name not in listed or "~" in name)


def assert_next_save_tidies(root, name):
    saved = Training(root, 9).save(name)
    assert leftovers(root) == []
    assert name is None or saved.path.name == f"CKPT+{name}"
    assert Training(root).resume() == 9


def contents(root):
    """The bytes of each file, and None for each folder, by relative path."""
    return {
        str(path.relative_to(root)): None if path.is_dir() else path.read_bytes()
        for path in root.rglob("*")
    }


def restore_copy(original, root):
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(original, root)
