"""Places in a bucket, as paths. `Path` itself would make `s3:/bucket` of `s3://bucket`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from lowmem_ckpt.errors import AnyPath

_URL = re.compile(r"\s*(s3|gs|az)://", re.IGNORECASE)
_COLLAPSED = re.compile(r"(s3|gs|az):[/\\]")

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())


class Url(_Path):
    def __str__(self) -> str:
        text = super().__str__()
        # What `relative_to` returns is of this class too.
        return text.replace(os.sep, "/").replace(":/", "://", 1) if _COLLAPSED.match(text) else text

    def absolute(self) -> "Url":
        return self

    @property
    def bucket(self) -> str:
        """With its scheme."""
        return f"{self.parts[0]}//{self.parts[1]}"

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and bool(_URL.match(path)))


def url_of(path: AnyPath) -> Url:
    if isinstance(path, Url):
        return path
    scheme, _, rest = os.fspath(path).strip().partition("://")
    url = Url(f"{scheme.lower()}:", *rest.split("/"))
    if len(url.parts) < 2:
        raise ValueError(f"{scheme}:// needs the name of a bucket after it.")
    # It is not repeated, since it may hold a secret.
    if re.search("[@:]", url.parts[1]) or re.search(r"\?\w[\w-]*=", rest):
        raise ValueError(
            f"A {scheme}:// URL names a bucket and a folder, and nothing else. The endpoint and "
            "the keys belong in `storage_options`, or in the environment."
        )
    if ".." in url.parts:
        raise ValueError(f'{url} cannot be used: a bucket knows no "..".')
    return url


def path_of(path: AnyPath) -> Path:
    """Like `Path`, but a URL stays one."""
    if isinstance(path, Path):
        return path
    return url_of(path) if is_url(path) else Path(path)


def absolute(path: Path) -> Path:
    """With no `..` in it, and its links as they are."""
    return path if is_url(path) else Path(os.path.abspath(path))
