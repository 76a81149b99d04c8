import pytest


@pytest.fixture(autouse=True)
def offline_on_one_thread(monkeypatch):
    """For the recipes' processes. One thread is faster on tiny models, and deterministic."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
