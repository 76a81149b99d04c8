"""A bucket behind the proxy, and what tests do to it without the product's help."""

import contextlib
import datetime
import functools
import json
import threading

import torch

from benchmarks.buckets import servers
from benchmarks.buckets.proxy import answer
from lowmem_ckpt import Checkpointer
from tests.crashes.training import Training
from tests.support import MIB, Buffers

_SOON = datetime.timedelta(milliseconds=1)
RETRIES = {
    "max_retries": 8,
    "retry_timeout": datetime.timedelta(seconds=60),
    "backoff": {"init_backoff": _SOON, "max_backoff": 2 * _SOON, "base": 2},
}
DOWN = answer("503 Service Unavailable")
DENIED = answer(
    "403 Forbidden",
    '<?xml version="1.0"?><Error><Code>SignatureDoesNotMatch</Code><Message>Check the key '
    f"{servers.SECRET}.</Message><AWSAccessKeyId>{servers.KEY}</AWSAccessKeyId></Error>",
)


class Bucket:
    def __init__(self, name, proxy, client):
        self.name, self.proxy, self.client = name, proxy, client
        client.create_bucket(Bucket=name)
        self.url = f"s3://{name}/run"
        self.options = {**servers.options_for(proxy.endpoint), "retry_config": RETRIES}
        self.kind = functools.partial(Checkpointer, mirror=self.url, storage_options=self.options)

    def training(self, root, step=None, **options):
        return Training(root, step, functools.partial(self.kind, **options))

    def fill(self, root, steps, name=None):
        training = self.training(root)
        for step in steps:
            training.go_to(step)
            training.save(name)
            training.checkpointer.wait()
        return training

    def keys(self, folder=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        found = (entry["Key"] for page in pages for entry in page.get("Contents", ()))
        return [key for key in found if folder in key]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def copy_in(self, folder, prefix):
        for path in filter(type(folder).is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())

    def records(self):
        """The listed ones, as the format's page describes them, by key."""
        keys = self.keys("/index/")
        listed = [k for k in keys if k.endswith(".json") and k.replace(".json", ".claim") in keys]
        return {key: json.loads(self.get(key))["checkpoint"] for key in listed}

    def steps(self):
        texts = (record["inline"]["CKPT.yaml"] for record in self.records().values())
        return sorted(int(text.partition("\nstep: ")[2].split()[0]) for text in texts)

    def part(self, number, name="model.ckpt", index=0):
        record = list(self.records().values())[number]
        return f"run/_mirror/data/{record['files'][name]['parts'][index]}"

    def flip_bit(self, key, offset=-1):
        data = bytearray(self.get(key))
        data[offset] ^= 1
        self.put(key, bytes(data))

    def named_parts(self):
        files = (file for record in self.records().values() for file in record["files"].values())
        return {f"run/_mirror/data/{part}" for file in files for part in file["parts"]}

    def assert_tidy(self):
        assert set(self.keys("/data/")) == self.named_parts()
        assert len(self.keys("/index/")) == 2 * len(self.records()) + 1

    @contextlib.contextmanager
    def counting(self):
        seen, start = [], len(self.proxy.requests)
        yield seen
        seen += self.proxy.requests[start:]

    @contextlib.contextmanager
    def answering(self, fate, when=lambda request: True):
        self.proxy.decide = lambda request: fate if when(request) else None
        try:
            yield
        finally:
            self.proxy.decide = lambda request: None

    @contextlib.contextmanager
    def holding(self, when):
        """Inside, those requests wait. Yield a function that returns once one does."""
        has_come, may_go = threading.Event(), threading.Event()

        def hold(request):
            if when(request):
                has_come.set()
                may_go.wait(60)

        def wait():
            assert has_come.wait(60)

        with self.answering(None, hold):
            try:
                yield wait
            finally:
                may_go.set()


def is_part(request):
    return "/_mirror/data/" in request.path.partition("?")[0]


def puts_part(request):
    return request.method == "PUT" and is_part(request)


def puts_record(request):
    return request.method == "PUT" and request.path.endswith(".json")


def large(seed=0, mib=20):
    """Most of it is one tensor, and many small ones follow."""
    generator = torch.Generator().manual_seed(seed)
    small = {f"small{n}": torch.randn(1000, generator=generator) for n in range(200)}
    return Buffers(base=torch.randn(mib * MIB // 4, generator=generator), **small)


def folders(root):
    return sorted(path.name for path in root.glob("CKPT*"))
