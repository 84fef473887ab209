"""Where checkpoints lie, and how they are listed, moved and deleted: in a folder, or in object storage.

In a folder, a checkpoint gets its final name only once it is whole. Object storage cannot rename a prefix, so there
the manifest is written last, and a prefix without one does not count. In both, the manifest is deleted first.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from attnres_train.checkpoint.storage import MANIFEST
from attnres_train.data.tokenizer_files import ARCHIVE
from attnres_train.files.disk import sync, unreadable
from attnres_train.files.last_checkpoint import FOLDER, last_saved
from attnres_train.files.remote import AnyPath, Remote, any_path
from attnres_train.schema.config import Config

log = logging.getLogger(__name__)

# What a save writes into a checkpoint. Anything else in there is the user's, and is never deleted.
_OWN_FILES = rf"{re.escape(MANIFEST)}|{re.escape(ARCHIVE)}|rank_\d{{5,}}(\.\d+)?\.safetensors"
_DRAFT_ENDINGS = (".partial", ".deleting")  # the second is from format version 1


def folder_of(config: Config) -> AnyPath:
    return any_path(config.checkpoint.dir) if config.checkpoint.dir else Path(config.run.dir, FOLDER)


def name_of(step: int) -> str:
    return f"step_{step:08d}"


def checkpoint_of(config: Config, step: int) -> AnyPath:
    return folder_of(config) / name_of(step)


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
        return [path for path in named_like_checkpoints(folder) if is_present(path)]


def named_like_checkpoints(folder: AnyPath) -> list[AnyPath]:
    """Newest first, whoever has written them."""
    with _listing(folder):
        return sorted(_entries(folder, r"step_\d+"), key=step_of, reverse=True)


def written_like_ours(folder: AnyPath) -> list[AnyPath]:
    """The checkpoints, whole or not, that have our names and our tensor files."""
    with _listing(folder):
        found = _entries(folder, r"step_\d{8,}(\.partial|\.deleting)?")
        return [path for path in found if any(file.name.startswith("rank_") for file in _entries(path, _OWN_FILES))]


def is_present(checkpoint: AnyPath) -> bool:
    """Whether its save has ended. It may have been damaged since."""
    if isinstance(checkpoint, Remote):
        return (checkpoint / MANIFEST).exists()
    return bool(_entries(checkpoint, _OWN_FILES))


def step_of(checkpoint: AnyPath) -> int:
    return int(checkpoint.name.partition(".")[0].rpartition("_")[2])


def draft_of(final: AnyPath) -> AnyPath:
    return final if isinstance(final, Remote) else final.with_suffix(".partial")


def is_taken(final: AnyPath) -> bool:
    """Whether anything lies where that checkpoint would be written."""
    return any(_entries(path, ".+") for path in {final, draft_of(final)})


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


def delete(checkpoint: AnyPath) -> bool:
    """Deletes our files of a checkpoint, and its draft. A failure gives False: it must not stop a save."""
    try:
        if isinstance(checkpoint, Path) and checkpoint.is_symlink():
            checkpoint.unlink()
        for file in _manifest_first(checkpoint):
            file.unlink()
        if isinstance(checkpoint, Path):
            for draft in filter(Path.is_dir, map(checkpoint.with_suffix, _DRAFT_ENDINGS)):
                shutil.rmtree(draft)
        with suppress(OSError):  # the user's files may be left in it
            checkpoint.rmdir()
    except OSError as error:
        log.warning(f"Cannot delete {checkpoint}: {error.strerror}.")
        return False
    return True


def _move(checkpoint: AnyPath, target: AnyPath) -> None:
    if isinstance(checkpoint, Path):
        checkpoint.rename(str(target))
        return
    for file in _manifest_first(checkpoint):
        (checkpoint / file.name).rename(Remote(f"{target}/{file.name}"))


def _manifest_first(checkpoint: AnyPath) -> list[AnyPath]:
    return sorted(_entries(checkpoint, _OWN_FILES), key=lambda file: file.name != MANIFEST)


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
