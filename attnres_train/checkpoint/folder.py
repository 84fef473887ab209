"""A run's `checkpoints/` folder. A checkpoint gets its final name only once it is whole."""

import logging
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.storage import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    UnusableCheckpointError,
    read_shards,
    write_shards,
)
from attnres_train.files.disk import replace_text, sync, unreadable, writing

log = logging.getLogger(__name__)

FOLDER = "checkpoints"  # in `run.dir`


class Checkpoints:
    """Saves, prunes and loads. All ranks call each method together, and get the same result or the same error."""

    def __init__(self, run_dir: Path, control: Control) -> None:
        self._folder = run_dir / FOLDER
        self._control = control
        self._marker = run_dir / "last_checkpoint"  # tells a new run from one that has lost its checkpoints

    def save(self, manifest: Manifest, shards: Sequence[Shard]) -> Path:
        """`shards` are on the host."""
        control = self._control
        final = self._folder / f"step_{manifest.progress.step:08d}"
        draft = final.with_suffix(".partial")
        with control.together(), writing(draft):
            if control.rank == 0:
                for leftover in [*self._folder.glob("step_*.partial"), *self._folder.glob("step_*.deleting")]:
                    _delete(leftover)
                draft.mkdir(parents=True, exist_ok=True)
        with control.together():
            chunks = write_shards(draft / f"rank_{control.rank:05d}.safetensors", shards)
        everyone = control.gather_on_first_rank(chunks)
        with control.together(), writing(final):
            if control.rank == 0:
                replace(manifest, chunks=[chunk for own in everyone for chunk in own]).write(draft)
                sync(draft)
                draft.rename(final)
                sync(self._folder)
                replace_text(self._marker, f"{final.name}\n")
        return final

    def prune(self, keep: int, keep_every: int) -> None:
        """Spares the newest `keep`, or all at 0, and the first at or after each multiple of `keep_every`."""
        with self._control.together():
            if keep and self._control.rank == 0:
                found = newest_first(self._folder)
                for path in set(found[keep:]) - _milestones(found, keep_every):
                    _delete(path)

    def load_newest(self, shards: Sequence[Shard], check: Callable[[Manifest], None]) -> Manifest | None:
        """Fills `shards` from the newest checkpoint that is whole and that `check` lets pass. None for a new run."""
        passed_over: dict[Path, UnusableCheckpointError] = {}
        with self._control.together():
            found = self._candidates() if self._control.rank == 0 else []
        for path in self._control.from_rank(0, found):
            try:
                manifest = load(path, shards, check, self._control)
            except UnusableCheckpointError as error:
                passed_over[path] = error
                continue
            self._set_aside(passed_over)
            return manifest
        require(
            not passed_over,
            f"No checkpoint in {self._folder} can be used: {'; '.join(map(str, passed_over.values()))}. "
            "Restore one from a copy, or start again in a new run.dir.",
        )
        return None

    def _candidates(self) -> list[Path]:
        found = newest_first(self._folder)
        require(
            found or not self._marker.exists(),
            f"{self._folder} is empty or gone, though this run has saved there. Restore it, or choose a new run.dir.",
        )
        return found

    def _set_aside(self, passed_over: dict[Path, UnusableCheckpointError]) -> None:
        """Under their old names they would count among those to keep, and block saves of their steps."""
        with self._control.together(), writing(self._folder):
            if self._control.rank == 0:
                for path, error in passed_over.items():
                    aside = _unused_name(path, "damaged" if isinstance(error, DamagedCheckpointError) else "abandoned")
                    path.rename(aside)
                    log.warning(f"Passed over {path.name}, now {aside.name}: {error}.")


def load(path: Path, shards: Sequence[Shard], check: Callable[[Manifest], None], control: Control) -> Manifest:
    """Of the kinds of tensor that the job asks for, such as `weight`, the checkpoint may have none to spare."""
    with control.together():
        manifest = Manifest.read(path)
        check(manifest)
        read_shards(path, manifest.chunks, shards)
    wanted = set().union(*control.gather_on_first_rank({shard.name for shard in shards}))
    kinds = tuple({name.partition("/")[0] + "/" for name in wanted})
    with control.together():
        if extra := {chunk.name for chunk in manifest.chunks if chunk.name.startswith(kinds)} - wanted:
            raise InputError(f"{path} holds {min(extra)}, which this model lacks. Use the run's config.yaml.")
    return manifest


def find_checkpoint(origin: Path) -> Path | None:
    """`origin` itself, or the newest of a run or of its `checkpoints` folder."""
    if (origin / MANIFEST).exists():
        return origin
    return next(iter(newest_first(origin / FOLDER) or newest_first(origin)), None)


def newest_first(folder: Path) -> list[Path]:
    try:
        found = [path for path in folder.iterdir() if re.fullmatch(r"step_\d+", path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from None
    return sorted(found, key=_step_of, reverse=True)


def _milestones(checkpoints: list[Path], every: int) -> set[Path]:
    """Of those, newest first, the oldest at or after each multiple of `every`."""
    if not every:
        return set()
    return set({_step_of(path) // every: path for path in checkpoints if _step_of(path) >= every}.values())


def _unused_name(checkpoint: Path, label: str) -> Path:
    names = (checkpoint.with_suffix(f".{label}{number or ''}") for number in count())
    return next(name for name in names if not name.exists())


def _delete(checkpoint: Path) -> None:
    """What cannot be deleted must not stand in the way of saving."""
    try:
        if checkpoint.is_symlink():
            checkpoint.unlink()
        else:  # renamed first, so that a half-deleted one is never tried
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".deleting")))
    except OSError as error:
        log.warning(f"Cannot delete {checkpoint}: {error.strerror}.")


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))
