"""Files in object storage, through fsspec, with the few methods of `Path` that checkpoints and data need."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError


@dataclass(frozen=True, order=True)
class Remote:
    """An object, or a prefix of several. Every failure of the store is an OSError."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Remote":
        return Remote(self.url.rpartition("/")[0])

    def exists(self) -> bool:
        try:
            self._call("info")  # its own `exists` takes any failure for a no
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        return int(self._call("size"))

    def iterdir(self) -> Iterator["Remote"]:
        return (self / name.rstrip("/").rpartition("/")[2] for name in self._call("ls", detail=False))

    def matches(self) -> list[str]:
        """The URLs that this pattern stands for."""
        return [self._located()[0].unstrip_protocol(name) for name in self._call("glob")]

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._call("cat_file", start=start, end=stop))

    def write_bytes(self, content: bytes) -> None:
        """An object appears whole, or not at all."""
        self._call("pipe_file", content)

    def upload(self, local: Path) -> None:
        self._call("put_file", first=(str(local),))

    def rename(self, target: "Remote") -> None:
        self._call("cp_file", target._located()[1])
        self.unlink()

    def unlink(self) -> None:
        self._call("rm_file")

    def rmdir(self) -> None:
        """Removes an empty folder. In an object store, a prefix goes with its last object."""
        if self.url.startswith("file://"):
            self._call("rmdir")

    def _call(self, method: str, *after: Any, first: tuple[str, ...] = (), **keywords: Any) -> Any:
        system, path = self._located()
        try:
            return getattr(system, method)(*first, path, *after, **keywords)
        except OSError as error:
            error.strerror = error.strerror or str(error)
            raise
        except Exception as error:  # each store's client has errors of its own
            raise OSError(0, str(error)) from None

    def _located(self) -> tuple[Any, str]:
        import fsspec

        options = {"auto_mkdir": True} if self.url.startswith("file://") else {}
        try:
            system, path = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)  # other ranks write too
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self.url}: {error}. For s3://, install the s3 extra.") from None
        return system, path


AnyPath = Path | Remote


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]*://", name))


def any_path(name: str) -> AnyPath:
    return Remote(name.rstrip("/")) if is_url(name) else Path(name)
