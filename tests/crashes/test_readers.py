"""A reader runs beside a trainer that saves and prunes."""

import itertools
import logging
import time

import pytest

from tests.crashes.processes import PATIENCE, running
from tests.crashes.training import NAMES, Training
from tests.storage_calls import calls_of, intercepted

# Damage that is reported is damage that was imagined.
pytestmark = pytest.mark.filterwarnings("error:.*is damaged")


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    yield
    assert [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING] == []


def advance(trainer, name):
    trainer.go_to(trainer.step + 1)
    trainer.checkpointer.save_and_keep_only({"step": trainer.step}, name=name)


def resume(reader, oldest):
    step = reader.resume()
    assert step is not None and step >= oldest
    assert not list(reader.checkpointer.checkpoints_dir.glob("*/DAMAGED.json"))
    return step


def list_all(reader, oldest):
    listed = reader.checkpointer.list_checkpoints()
    assert listed and max(checkpoint.meta["step"] for checkpoint in listed) >= oldest
    for checkpoint in listed:
        assert checkpoint.paramfiles.keys() == reader.checkpointer.recoverables.keys()


@pytest.mark.parametrize(("name", "saves"), [(None, 1), ("latest", 1), ("latest", 2)])
@pytest.mark.parametrize("read", [resume, list_all])
def test_trainer_moves_on_before_each_call_of_the_reader(root, name, read, saves):
    """After two saves, a name can be back with the inode that it had."""
    trainer, reader = Training(root, 0), Training(root)
    advance(trainer, name)
    for number, call in enumerate(calls_of(root, lambda: read(reader, 0))):
        print("Overtaken before", number, call)
        count = itertools.count()

        def overtake(call, perform, count=count, number=number):
            if next(count) == number:
                for _ in range(saves):
                    advance(trainer, name)
            return perform()

        with intercepted(root, overtake):
            read(reader, trainer.step)


def test_reader_that_is_overtaken_many_times_never_starts_from_scratch(root):
    trainer, reader = Training(root, 0), Training(root)
    advance(trainer, None)

    def overtake(call, perform):
        if call.name == "list" and trainer.step < 100:
            advance(trainer, None)
        return perform()

    with intercepted(root, overtake):
        assert reader.resume() is not None


@pytest.mark.parametrize("name", NAMES)
def test_reader_beside_a_trainer_at_full_speed(root, name):
    trainer, reader = Training(root, 0), Training(root)
    advance(trainer, name)

    def train():
        while True:
            advance(trainer, name)

    with running(train) as process:
        seen, deadline = {1}, time.monotonic() + PATIENCE
        while len(seen) < 60:
            assert process.is_alive() and time.monotonic() < deadline
            list_all(reader, max(seen))
            seen.add(resume(reader, max(seen)))
