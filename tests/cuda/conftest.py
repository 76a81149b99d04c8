"""Each test here runs in a worker: on a GPU if the machine has what it needs, else on the stand-in.

The stand-in has to be preloaded, so pytest's own process cannot use it. A worker also keeps a crash
from ending the run.
"""

import contextlib

import pytest
import torch

from tests import stand_in
from tests.cuda.worker import Worker, is_worker

pytest.register_assert_rewrite("tests.cuda.support")


def needs_stand_in(test):
    gpus = 0 if stand_in.is_active() else torch.cuda.device_count()
    if test.get_closest_marker("real_gpu") and not gpus:
        pytest.skip("needs a real GPU: the stand-in has neither cuDNN nor NCCL")
    wanted = 2 if test.get_closest_marker("two_gpus") else 1
    return gpus < wanted or test.get_closest_marker("stand_in") is not None


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield {
            on_stand_in: stack.enter_context(Worker(tmp_path_factory.mktemp("cuda"), on_stand_in))
            for on_stand_in in (False, True)
        }


@pytest.fixture
def worker(request):
    on_stand_in = needs_stand_in(request.node)
    request.node.user_properties.append(("device", "stand-in" if on_stand_in else "GPU"))
    return request.getfixturevalue("workers")[on_stand_in]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if not is_worker():
        item.fixturenames = ["worker"]  # Its own are set up where it runs.


def pytest_pyfunc_call(pyfuncitem):
    if is_worker():
        return None
    reads_counters = pyfuncitem.get_closest_marker("stand_in") is not None
    pyfuncitem.funcargs["worker"].run(pyfuncitem.nodeid, untouched=reads_counters)
    return True


@pytest.fixture(params=["torch", "safetensors"])
def format(request):
    return request.param
