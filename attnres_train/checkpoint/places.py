"""Where checkpoints lie, and how they are listed, moved and deleted: in a folder, or in object storage.

In a folder, a checkpoint gets its final name only once it is whole. Object storage cannot rename a prefix, so there
the manifest is written last and deleted first, and a prefix without one does not count.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from attnres_train.checkpoint.storage import MANIFEST
from attnres_train.files.disk import sync, unreadable
from attnres_train.files.remote import AnyPath, Remote, any_path
from attnres_train.schema.config import Config

log = logging.getLogger(__name__)

FOLDER = "checkpoints"  # in `run.dir`
MARKER = "last_checkpoint"  # in `run.dir`. It tells a new run from one that has lost its checkpoints


def folder_of(config: Config) -> AnyPath:
    return any_path(config.checkpoint.dir) if config.checkpoint.dir else Path(config.run.dir, FOLDER)


def name_of(step: int) -> str:
    return f"step_{step:08d}"


def checkpoint_of(config: Config, step: int) -> AnyPath:
    return folder_of(config) / name_of(step)


def last_saved(run_dir: Path) -> AnyPath | None:
    """The marker has a checkpoint's name, or its whole path if it lies outside the run's folder."""
    with suppress(OSError, ValueError):
        if re.search(r"step_\d+$", name := (run_dir / MARKER).read_text(encoding="utf-8").strip()):
            return any_path(name) if "/" in name else run_dir / FOLDER / name
    return None


def find_checkpoint(origin: AnyPath) -> AnyPath | None:
    """`origin` itself, or the newest of a run or of a folder of checkpoints."""
    with _listing(origin):
        if (origin / MANIFEST).exists():
            return origin
    found = newest_first(origin / FOLDER) or newest_first(origin)
    last = last_saved(origin) if isinstance(origin, Path) else None
    if last and not (found and step_of(found[0]) >= step_of(last)):
        found = newest_first(last.parent) or found
    return next(iter(found), None)


def newest_first(folder: AnyPath) -> list[AnyPath]:
    with _listing(folder):
        found = [path for path in _entries(folder, r"step_\d+") if not _is_unfinished(path)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: AnyPath) -> int:
    return int(checkpoint.name.rpartition("_")[2])


def draft_of(final: AnyPath) -> AnyPath:
    return final if isinstance(final, Remote) else final.with_suffix(".partial")


def begin_draft(draft: AnyPath) -> None:
    """Clears away what interrupted saves and deletions have left."""
    for path in _entries(draft.parent, r"step_\d+(\.partial|\.deleting)?"):
        if "." in path.name or _is_unfinished(path):
            delete(path)
    if isinstance(draft, Path):
        draft.mkdir(parents=True, exist_ok=True)


def commit(draft: AnyPath, final: AnyPath) -> None:
    """Once the draft has its manifest."""
    if isinstance(draft, Path):
        sync(draft)
        _move(draft, final)
        sync(draft.parent)


def set_aside(checkpoint: AnyPath, label: str) -> AnyPath:
    names = (checkpoint.parent / f"{checkpoint.name}.{label}{number or ''}" for number in count())
    aside = next(name for name in names if not name.exists())
    _move(checkpoint, aside)
    return aside


def delete(checkpoint: AnyPath) -> None:
    """What cannot be deleted must not stand in the way of saving."""
    try:
        if isinstance(checkpoint, Remote):
            for file in _manifest_first(checkpoint):
                file.unlink()
        elif checkpoint.is_symlink():
            checkpoint.unlink()
        else:  # renamed first, so that a half-deleted one is never tried
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".deleting")))
    except OSError as error:
        log.warning(f"Cannot delete {checkpoint}: {error.strerror}.")


def _move(checkpoint: AnyPath, target: AnyPath) -> None:
    if isinstance(checkpoint, Path):
        checkpoint.rename(str(target))
        return
    for file in _manifest_first(checkpoint):
        file.rename(Remote(f"{target}/{file.name}"))


def _manifest_first(checkpoint: Remote) -> list[Remote]:
    return sorted(
        (checkpoint / each.name for each in _entries(checkpoint, ".+")), key=lambda file: file.name != MANIFEST
    )


def _is_unfinished(checkpoint: AnyPath) -> bool:
    return isinstance(checkpoint, Remote) and not (checkpoint / MANIFEST).exists()


def _entries(folder: AnyPath, pattern: str) -> list[AnyPath]:
    try:
        return [folder / path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def _listing(folder: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(folder, error) from None
