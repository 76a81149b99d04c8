"""No file runs code, on any torch and whichever hook reads it. Each payload only makes a folder."""

import functools
import io
import os
import pickle
import tarfile
import threading
import types
import zipfile

import pytest
import torch
from speechbrain.alignment.aligner import HMMAligner
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.processing.features import InputNormalization
from torch.optim import lr_scheduler, swa_utils

import lowmem_ckpt
from lowmem_ckpt import Checkpointer, CheckpointError, Pretrainer, UnsafeCheckpointError
from lowmem_ckpt.formats import limits
from tests.formats.test_bad_files import MakesFolder
from tests.support import (
    assert_same,
    load,
    mlp,
    replace_record,
    save,
    save_own,
    save_state,
    snapshot,
    trained,
)
from tests.torch_versions import HAS_TORCHSCRIPT, trusting

pytestmark = pytest.mark.filterwarnings("ignore")


def as_tar(path, payload, first_name="storages"):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT, encoding="latin-1") as tar:
        for name in dict.fromkeys([first_name, "storages", "tensors", "pickle"]):
            member = tarfile.TarInfo(name)
            member.size = len(data := pickle.dumps(payload, 2))
            tar.addfile(member, io.BytesIO(data))


def as_torchscript(path, payload):
    """Such an archive holds code that torch would compile and could run."""
    torch.jit.save(torch.jit.script(torch.nn.Identity()), str(path))


def as_tar_that_starts_like_the_old_format(path, payload):
    """torch tries the tar first, and our reader sees five harmless pickles in the member's name."""
    values = (torch.serialization.MAGIC_NUMBER, 1001, {}, {}, [])
    start = b"".join(pickle.dumps(value, 2) for value in values)
    as_tar(path, payload, start.decode("latin-1"))


def with_a_second_index(path, payload):
    """torch looks up names without regard to case."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/DATA.PKL", pickle.dumps(payload, 2))
        archive.writestr("archive/data.pkl", pickle.dumps({}, 2))
        archive.writestr("archive/version", "3\n")


FORMS = {
    "zip": lambda path, payload: torch.save(payload, path),
    "before_1_6": lambda p, payload: torch.save(payload, p, _use_new_zipfile_serialization=False),
    "bare_pickle": lambda path, payload: path.write_bytes(pickle.dumps(payload)),
    "text_pickle": lambda path, payload: path.write_bytes(pickle.dumps(payload, 0)),
    "tar": as_tar,
    **({"torchscript": as_torchscript} if HAS_TORCHSCRIPT else {}),
}
# Our reader finds these harmless, and torch's does not.
DISGUISES = [as_tar_that_starts_like_the_old_format, with_a_second_index]


def speechbrains(function):
    """Stand for a hook in another release of SpeechBrain."""
    namespace = {**function.__globals__, "__name__": "speechbrain.later"}
    return types.FunctionType(function.__code__, namespace)


@speechbrains
def unpickles(obj, path, end_of_epoch=False):
    obj.state = torch.load(path, weights_only=False)


def read(file):
    return torch.load(io.BytesIO(file.read()), weights_only=False)


@speechbrains
def delegates(obj, path, end_of_epoch=False):
    with open(path, "rb") as file:
        obj.state = read(file)


class OwnScheduler(NewBobScheduler):
    def load(self, path, end_of_epoch=False):
        super().load(path, end_of_epoch)


def resume(folder, model, obj, hook=None):
    load(folder, {"custom_load_hooks": {"it": hook} if hook else None}, model=model, it=obj)


def transfer(folder, model, obj):
    (source,) = folder.iterdir()
    pretrainer = Pretrainer(folder.parent / "collected", {"model": model, "it": obj})
    pretrainer.collect_files(str(source))
    pretrainer.load_collected()


READERS = {
    "scheduler": lambda *args: resume(*args, NewBobScheduler(0.1)),
    "normalization": lambda *args: resume(*args, InputNormalization()),
    "aligner": lambda *args: resume(*args, HMMAligner()),
    "weights_only_off": lambda *args: resume(*args, types.SimpleNamespace(), unpickles),
    "pretrainer": lambda *args: transfer(*args, InputNormalization()),
    "pretrainer_with_a_load_hook": lambda *args: transfer(*args, NewBobScheduler(0.1)),
}
# Nothing shows beforehand that these call `torch.load`.
INDIRECT_READERS = {
    "helper": lambda *args: resume(*args, types.SimpleNamespace(), delegates),
    "subclass": lambda *args: resume(*args, OwnScheduler(0.1), OwnScheduler.load),
    "partial": lambda *a: resume(*a, NewBobScheduler(0.1), functools.partial(NewBobScheduler.load)),
    "loader": lambda folder, _: lowmem_ckpt.average_checkpoints(
        Checkpointer(folder).list_checkpoints(), "it", speechbrains(lambda path: torch.load(path))
    ),
}
STREAMING_READERS = {
    "module": lambda *args: resume(*args, mlp()),
    "transfer": lambda *args: transfer(*args, mlp()),
    "load_model": lambda folder, model: lowmem_ckpt.load_model(model, next(folder.glob("*/it.*"))),
    "average": lambda folder, _: lowmem_ckpt.average_checkpoints(
        Checkpointer(folder).list_checkpoints(), "it"
    ),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = save(tmp_path / "save", model=mlp(), it=mlp()).paramfiles["it"]
    original = torch.load

    def write_with(write):
        write(path, MakesFolder(tmp_path / "ran"))
        return path

    yield write_with
    assert not (tmp_path / "ran").exists() and torch.load is original


@pytest.mark.parametrize("write", [*FORMS.values(), *DISGUISES])
def test_torch_itself_would_run_these(tmp_path, write):
    write(path := tmp_path / "file", MakesFolder(tmp_path / "ran"))
    try:
        loaded = torch.load(path, weights_only=False)
    except Exception:  # What the payload returns is not what the format calls for.
        loaded = None
    assert (tmp_path / "ran").exists() or isinstance(loaded, torch.jit.ScriptModule)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", FORMS)
def test_speechbrains_hooks_never_get_the_file(tmp_path, plant, form, reader):
    path, before = plant(FORMS[form]), snapshot(model := mlp())
    with pytest.raises(UnsafeCheckpointError, match=rf"(?s){path.name}.*code.*Nothing was changed"):
        READERS[reader](tmp_path / "save", model)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("reader", INDIRECT_READERS)
@pytest.mark.parametrize("form", FORMS)
def test_speechbrains_code_is_guarded_wherever_it_is_called_from(tmp_path, plant, form, reader):
    plant(FORMS[form])
    with pytest.raises(UnsafeCheckpointError):
        INDIRECT_READERS[reader](tmp_path / "save", mlp())


@pytest.mark.parametrize("reader", STREAMING_READERS)
@pytest.mark.parametrize("form", FORMS)
def test_our_own_readers(tmp_path, plant, form, reader):
    plant(FORMS[form])
    with pytest.raises(CheckpointError, match=r"it\.ckpt"):
        STREAMING_READERS[reader](tmp_path / "save", mlp())


@pytest.mark.parametrize("write", DISGUISES)
def test_a_hook_gets_what_our_reader_has_seen(tmp_path, plant, write):
    plant(write)
    resume(tmp_path / "save", mlp(), obj := types.SimpleNamespace(), unpickles)
    assert obj.state == {}


def test_a_hook_gets_what_torch_would_give_it(tmp_path):
    base = torch.randn(4, 6)
    state = {
        "views": [base.t(), base[1:, ::2], base, base],
        "dressed": [torch.nn.Parameter(base), base.to_sparse(), torch.randn(2) * 1j],
        "plain": [{1}, b"a", 1j, torch.Size([2]), torch.bfloat16, torch.device("cpu")],
    }
    save_state(tmp_path, state, "it")
    load(tmp_path, {"custom_load_hooks": {"it": unpickles}}, it=(obj := types.SimpleNamespace()))
    assert_same(obj.state, state)
    views = obj.state["views"]
    assert [view.stride() for view in views] == [view.stride() for view in state["views"]]
    assert views[2] is views[3] and type(obj.state["dressed"][0]) is torch.nn.Parameter


def test_other_threads_keep_torchs_function(tmp_path):
    torch.save(MakesFolder(tmp_path / "asked for"), own := tmp_path / "own")

    @speechbrains
    def hook(action, path, end_of_epoch):
        action()

    def action():
        thread = threading.Thread(target=lambda: torch.load(own, weights_only=False))
        thread.start()
        thread.join()

    save_state(tmp_path, {}, "it")
    load(tmp_path, {"custom_load_hooks": {"it": hook}}, it=action)
    assert (tmp_path / "asked for").exists()


def test_the_aligner_is_beyond_the_limits_on_size(tmp_path, monkeypatch, caplog):
    for name, limit in {"MAX_TENSORS": 2, "MAX_INDEX_BYTES": 100, "MAX_VALUES": 10**6}.items():
        monkeypatch.setattr(limits, name, limit)
    saved, aligner = HMMAligner(), HMMAligner()
    saved.align_dict = {f"utterance {n}": torch.arange(n) for n in range(300)}
    save_own(tmp_path, aligner=saved)
    load(tmp_path, aligner=aligner)
    assert_same(aligner.align_dict, saved.align_dict)
    assert "refuse" not in caplog.text and not limits.are_lifted()


SCHEDULERS = {
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
    "linear": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10, anneal_strategy="linear"),
    "swa": lambda optimizer: swa_utils.SWALR(optimizer, 0.1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_that_save_a_formula(tmp_path, name):
    saved, live = (SCHEDULERS[name](trained()[1]) for _ in range(2))
    saved.step()
    save_state(tmp_path, saved.state_dict(), "it")
    load(tmp_path, {"custom_load_hooks": {"it": lowmem_ckpt.torch_recovery}}, it=live)
    assert live.state_dict() == saved.state_dict()


@pytest.mark.parametrize(
    ("instructions", "is_allowed"),
    [
        (b"ctorch.optim.lr_scheduler\nOneCycleLR\nU\x0e_annealing_cos\x86R", True),
        (b"ctorch.optim.lr_scheduler\nOneCycleLR\nU\x08__init__\x86R", False),
        (b"ctorch._utils\n_rebuild_tensor\nU\x0b__globals__\x86R", False),
        (b"ctorch.optim.lr_scheduler\nOneCycleLR\n)\x81", False),
    ],
)
def test_getattr_reaches_only_those_formulas(tmp_path, instructions, is_allowed):
    path = save_state(tmp_path, {}, "it").paramfiles["it"]
    replace_record(path, ".pkl", b"c__builtin__\ngetattr\n" + instructions + b".")
    options, obj = {"custom_load_hooks": {"it": unpickles}}, types.SimpleNamespace()
    if is_allowed:
        load(tmp_path, options, it=obj)
        assert obj.state is lr_scheduler.OneCycleLR._annealing_cos
    else:
        with pytest.raises(UnsafeCheckpointError):
            load(tmp_path, options, it=obj)


class Loss(float):
    pass


@pytest.mark.parametrize("entry", [Loss, (Loss, f"{__name__}.Loss")], ids=["class", "pair"])
def test_a_class_is_trusted_on_request(tmp_path, entry):
    saved, live = NewBobScheduler(0.1), NewBobScheduler(0.1)
    saved.metric_values = [Loss(2.5)]
    save(tmp_path, scheduler=saved)
    with pytest.raises(UnsafeCheckpointError, match=r"lowmem_ckpt\.add_safe_globals\(\[.*Loss\]\)"):
        load(tmp_path, scheduler=live)
    with trusting(entry):
        load(tmp_path, scheduler=live)
    assert live.metric_values == [2.5] and type(live.metric_values[0]) is Loss


@pytest.mark.parametrize("given", [Loss, "os.mkdir", ["os.mkdir"], [os.mkdir, 3], None])
def test_what_cannot_be_trusted_is_named_and_nothing_is_added(tmp_path, plant, given):
    plant(FORMS["zip"])
    with pytest.raises(TypeError, match="add_safe_globals takes"):
        lowmem_ckpt.add_safe_globals(given)
    with pytest.raises(UnsafeCheckpointError):
        READERS["scheduler"](tmp_path / "save", mlp())
