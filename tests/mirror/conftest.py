import itertools
import os

import pytest

from benchmarks.buckets import servers
from benchmarks.buckets.proxy import Proxy
from lowmem_ckpt import background
from lowmem_ckpt.store.mirror import syncing

pytest.register_assert_rewrite("tests.mirror.support")
_numbers = itertools.count()


@pytest.fixture(scope="session")
def store():
    with servers.moto() as port:
        yield port, servers.client_for(port)


@pytest.fixture
def bucket(store, monkeypatch):
    """An empty bucket. The environment leads to it too, so that nothing looks for a cloud."""
    from tests.mirror.support import Bucket

    port, client = store
    monkeypatch.setattr(syncing, "PAUSES", (0, 0))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with Proxy(port) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in servers.options_for(proxy.endpoint).items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
        made = Bucket(f"bucket-{next(_numbers)}", proxy, client)
        yield made
        proxy.decide = lambda request: None
        background.outlast_uploads()
        assert not background._workers, "an error of an upload has not been raised"
