"""A run's `checkpoints/` folder. A checkpoint gets its final name only once it is whole."""

import logging
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from attnres_parallel.control import Control
from attnres_parallel.errors import InputError, require
from attnres_parallel.sharding import Shard
from attnres_train.checkpoint.storage import (
    DamagedCheckpointError,
    Manifest,
    UnusableCheckpointError,
    read_shards,
    write_shards,
)
from attnres_train.files import sync, writing

log = logging.getLogger(__name__)


class Checkpoints:
    """All ranks call each method together, and get the same result or the same error."""

    def __init__(self, folder: Path, control: Control) -> None:
        self._folder, self._control = folder, control

    def save(self, manifest: Manifest, shards: Sequence[Shard], keep: int, keep_every: int = 0) -> Path:
        """`shards` are on the host. With `keep` at 0, no older checkpoint is deleted."""
        control, final = self._control, self._folder / f"step_{manifest.progress.step:08d}"
        draft = final.with_suffix(".partial")
        with control.together(), writing(draft):
            if control.rank == 0:
                self._delete_leftovers()
                draft.mkdir(parents=True)
        with control.together():
            chunks = write_shards(draft / f"rank_{control.rank:05d}.safetensors", shards)
        everyone = control.gather_on_first_rank(chunks)
        with control.together(), writing(final):
            if control.rank == 0:
                replace(manifest, chunks=[chunk for own in everyone for chunk in own]).write(draft)
                sync(draft)
                draft.rename(final)
                sync(self._folder)
                for old in newest_first(self._folder)[keep:] if keep else []:
                    if not keep_every or _step_of(old) % keep_every:
                        old.rename(old.with_suffix(".partial"))  # so that a half-deleted one is never tried
                self._delete_leftovers()
        return final

    def load_newest(self, shards: Sequence[Shard], check: Callable[[Manifest], None]) -> Manifest | None:
        """Fills `shards` from the newest checkpoint that is whole and that `check` lets pass. None for a new run."""
        passed_over: dict[Path, UnusableCheckpointError] = {}
        for path in self._control.from_rank(0, newest_first(self._folder)):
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

    def _set_aside(self, passed_over: dict[Path, UnusableCheckpointError]) -> None:
        """Under their old names they would count among those to keep, and block saves of their steps."""
        with self._control.together(), writing(self._folder):
            for path, error in passed_over.items() if self._control.rank == 0 else ():
                label = "damaged" if isinstance(error, DamagedCheckpointError) else "abandoned"
                aside = next(name for n in count() if not (name := path.with_suffix(f".{label}{n or ''}")).exists())
                path.rename(aside)
                log.warning(f"Passed over {path.name}, now {aside.name}: {error}.")

    def _delete_leftovers(self) -> None:
        for leftover in self._folder.glob("step_*.partial"):
            shutil.rmtree(leftover)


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


def newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=_step_of, reverse=True)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))
