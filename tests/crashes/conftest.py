import os

import pytest


@pytest.fixture
def root(tmp_path):
    return tmp_path / "save"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """These tests make thousands of saves. Each sync is still called, to be seen or to fail."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
