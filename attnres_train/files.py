"""Writing that survives a crash, and that fails with a clear message."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attnres_parallel.errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Nothing that was saved is lost: "
            "free space or correct the permissions, and run the same command again."
        ) from None


def unreadable(path: Path, error: OSError) -> RunError:
    """For errors that say nothing about the file's content, and may pass."""
    return RunError(
        f"Cannot read {path}: {error.strerror or error}. Check the file system, and run the same command again."
    )


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
