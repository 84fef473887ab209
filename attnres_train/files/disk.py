"""Files that survive a crash and keep out a rival process, and clear errors for reading and writing them."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.files.remote import AnyPath, Remote

log = logging.getLogger(__name__)


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Nothing that was saved is lost: "
            "free space or correct the permissions, and run the same command again."
        ) from None


def unreadable(path: AnyPath, error: OSError) -> RunError:
    """For errors that say nothing about the file's content, and may pass."""
    return RunError(
        f"Cannot read {path}: {error.strerror or error}. Check the file system, and run the same command again."
    )


def require_format(path: AnyPath, version: int, newest: int) -> None:
    require(
        version <= newest,
        f"{path} has format version {version}, and this release reads up to {newest}. Upgrade attnres-train.",
    )


def replace_text(path: AnyPath, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: AnyPath, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    if isinstance(path, Remote):
        with writing(path):
            path.write_bytes(content)
        return
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_to_lock(file: IO[Any]) -> bool:
    """False if another process has it. The kernel holds it until the file is closed, so a dead process leaves none."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems have no locks, and that must not keep anyone from working
        folder = Path(file.name).parent
        log.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second job out of it.")
    return True


@contextmanager
def staging(folder: Path, output: object) -> Iterator[None]:
    """A folder for the drafts of `output`, removed on leaving. One that a killed process left is taken over."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir()}
    require(
        "lock" in names or all(name.startswith(".nfs") for name in names),
        f"{folder} is needed for the drafts of {output}, and holds other files. Move it, or give another --out.",
    )
    with (folder / "lock").open("wb") as lock:
        require(try_to_lock(lock), f"another process is writing {output}. Wait for it, or give another --out.")
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # NFS keeps a deleted file, and so its folder, until it is closed
        folder.rmdir()


def require_writable(folder: Path, named: str) -> None:
    """Checks without creating anything, so that bad input leaves nothing behind. `named` is how the user gave it."""
    try:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"{named} cannot be used: {error.strerror}. Choose another folder.") from None
    require(
        existing.is_dir() and os.access(existing, os.W_OK),
        f"{named} cannot be written: {existing} is no folder, or is read-only. Choose another.",
    )
