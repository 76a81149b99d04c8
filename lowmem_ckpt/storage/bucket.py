"""The objects of one bucket. This is the only module that uses obstore."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lowmem_ckpt.errors import BucketError
from lowmem_ckpt.storage.urls import Url

# obstore takes these apart from a store's own options, and panics if they are among them.
_CLIENT_OPTION = re.compile(
    r"allow_\w+|(\w+_)?timeout|default_\w+|http[12]_\w+|pool_\w+|proxy_\w+|randomize_addresses"
    r"|root_certificate|user_agent"
)
# The timeout covers a whole request. Only an endpoint that the user gives can start with `http:`.
_CLIENT_DEFAULTS = {"timeout": "120s", "allow_http": True}
_SECRET = re.compile("key|secret|token|sas|password|service_account", re.IGNORECASE)
_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")
_CHUNK = 256 * 1024
# How often a response may break off without having brought a byte.
_RESUMPTIONS = 3

# obstore's threads do not survive a fork. A child that used it would hang, and its parent too.
_used_in: set[int] = set()


class Object(NamedTuple):
    size: int
    unixtime: float
    etag: str | None


class Bucket:
    """Each call is retried by obstore. A missing object is a `FileNotFoundError`."""

    def __init__(self, url: Url, options: Mapping[str, Any] | None) -> None:
        """This makes no request."""
        try:
            import obstore
            import obstore.exceptions
            import obstore.store
        except ImportError:
            raise BucketError(
                f"{url} needs obstore. Install it with: pip install 'lowmem_ckpt[mirror]'"
            ) from None
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a mapping, not a {type(options).__name__}")
        self._url, self._obstore = url, obstore
        arguments = _arguments(options or {})
        in_environment = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)}
        self._secrets = [
            value
            for name, value in (*arguments.items(), *in_environment.items())
            if _SECRET.search(name) and isinstance(value, str) and len(value) > 3
        ]
        with self._explaining("cannot be opened"):
            self._store: Any = obstore.store.from_url(url.bucket, **arguments)

    def objects(self, folder: str) -> dict[str, Object]:
        """Return all below a folder, by their paths inside it."""
        with self._request("cannot be listed"):
            return _by_name(self._store.list(folder).collect(), folder)

    def children(self, folder: str) -> tuple[dict[str, Object], list[str]]:
        """Return the objects in a folder, and the names of its folders."""
        with self._request("cannot be listed"):
            found = self._store.list_with_delimiter(folder or None)
        folders = [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]]
        return _by_name(found["objects"], folder), folders

    def get(self, key: str) -> bytes:
        with self._request("cannot be read", key):
            return bytes(self._store.get(key).bytes())

    def chunks(self, key: str, start: int, end: int, etag: str | None) -> Iterator[memoryview]:
        """Yield what the object has of a range, as it arrives. With `etag`, of that version."""
        failures = 0
        while start < end:
            stream = None
            try:
                with self._request("cannot be read", key):
                    options = {"range": (start, end), **({"if_match": etag} if etag else {})}
                    stream = iter(self._store.get(key, options=options).stream(_CHUNK))
                while True:
                    with self._request("cannot be read", key):
                        chunk = next(stream, None)
                    if chunk is None:
                        return
                    start, failures = start + len(chunk), 0
                    yield memoryview(chunk)
            except BucketError as error:
                if "416 Range Not Satisfiable" in str(error):
                    return
                # A slow reader can make a response outlast the timeout.
                if stream is None or (failures := failures + 1) > _RESUMPTIONS:
                    raise

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._request("cannot be written"):
            self._store.put(key, data, use_multipart=False)

    def put_unless_there(self, key: str, data: bytes) -> bool:
        """Return False if it may hold something else."""
        with contextlib.suppress(BucketError), self._request("cannot be written"):
            self._store.put(key, data, mode="create")
            return True
        # The put may have succeeded even so, and some stores have no conditional one.
        try:
            self.get(key)
        except FileNotFoundError:
            self.put(key, data)
        return False

    def delete(self, keys: Sequence[str]) -> None:
        """In any order. They need not be there."""
        try:
            with self._request("cannot be deleted from", "some objects"):
                if keys:
                    self._store.delete(keys)
        except FileNotFoundError:  # That has ended the batch.
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    @contextlib.contextmanager
    def _request(self, failure: str, key: str | None = None) -> Iterator[None]:
        """Without a `key`, nothing but the bucket itself can be missing."""
        if _used_in - {os.getpid()}:
            raise BucketError(
                f"{self._url} cannot be used in a process that was forked after its parent had "
                'used a bucket. Start it with the method "spawn" or "forkserver".'
            )
        _used_in.add(os.getpid())
        with self._explaining(failure, key):
            yield

    @contextlib.contextmanager
    def _explaining(self, failure: str, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A panic in Rust is no `Exception`.
            if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
                raise
            is_gone = (FileNotFoundError, self._obstore.exceptions.PreconditionError)
            if key and isinstance(error, is_gone):
                raise FileNotFoundError(f"{self._url.bucket}/{key} is not there") from None
            raise BucketError(f"{self._url} {failure}: {self._cause(str(error))}.") from None

    def _cause(self, text: str) -> str:
        text, _, details = text.partition("\n\nDebug source:")
        # A store's answer repeats the request, with its key and signature.
        text, *answer = re.split(r"\ufeff?<\?xml|<Error>", text, maxsplit=1)
        causes = re.findall(r"<(?:Code|Message)>([^<\n]*)", "".join(answer))
        # Only the details say why a connection has failed.
        innermost = r'(?:message|error): "([^"]+)"|(?:hyper::Error|InvalidCertificate)\(\s*(\w+)'
        causes += ["".join(found) for found in re.findall(innermost, details)[-1:] if not answer]
        text = ": ".join(dict.fromkeys(part.strip(" :\n") for part in (text, *causes)))
        text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return " ".join(text.split()).rstrip(".")


def _arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Take options as YAML gives them: flat, with numbers, and None for those that are not set."""
    arguments: dict[str, Any] = {"client_options": dict(_CLIENT_DEFAULTS)}
    for name, value in {**options, **(options.get("config") or {})}.items():
        name = str(name).lower()
        bare = name.removeprefix("aws_").removeprefix("azure_").removeprefix("google_")
        if value is None or name == "config":
            continue
        if isinstance(value, str):
            value = value.strip()  # As read from a file. obstore would panic at a line break.
        if type(value) in (int, float):
            value = f"{value}s" if bare.endswith("timeout") else str(value)
        if "endpoint" in name and not re.match("https?://[^/]", str(value)):
            raise BucketError(f"{name} in storage_options must start with https:// or http://.")
        if name == "client_options":
            arguments[name].update(value)
        elif _CLIENT_OPTION.fullmatch(bare):
            arguments["client_options"][bare] = value
        else:
            arguments[name] = value
    return arguments


def _by_name(found: Sequence[Any], folder: str) -> dict[str, Object]:
    start = len(folder) + 1 if folder else 0
    return {
        meta["path"][start:]: Object(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"])
        for meta in found
        # Consoles and mounts stand for a folder by an empty object of its name.
        if meta["path"][start:]
    }
