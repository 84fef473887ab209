"""A run's checkpoints: saving, pruning, and finding the one to go on from."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint import places
from attnres_train.checkpoint.storage import (
    DamagedCheckpointError,
    Manifest,
    UnusableCheckpointError,
    read_shards,
    write_shards,
)
from attnres_train.files.disk import replace_text, writing
from attnres_train.files.remote import AnyPath, any_path
from attnres_train.model.mtp.spec import is_predictors

log = logging.getLogger(__name__)

T = TypeVar("T")
_OWNER = "run_dir"  # in `checkpoint.dir`


class Checkpoints:
    """Saves, prunes and loads. All ranks call each method together, and get the same result or the same error."""

    def __init__(
        self, run_dir: Path, control: Control, elsewhere: str | None = None, spared: Collection[int] = ()
    ) -> None:
        """`elsewhere` is `checkpoint.dir`. The checkpoints of the `spared` steps are never pruned."""
        self._run_dir = run_dir
        self._control = control
        self._elsewhere = elsewhere
        self._spared = spared
        folder = any_path(elsewhere) if elsewhere else run_dir / places.FOLDER
        self._folder = folder.absolute() if elsewhere and isinstance(folder, Path) else folder

    def save(self, manifest: Manifest, shards: Sequence[Shard]) -> AnyPath:
        """`shards` are on the host."""
        control = self._control
        final = self._folder / places.name_of(manifest.progress.step)
        draft = places.draft_of(final)
        with control.together(), writing(draft):
            if control.rank == 0:
                places.begin_draft(draft)
        with control.together():
            chunks = write_shards(draft / f"rank_{control.rank:05d}.safetensors", shards)
        everyone = control.gather_on_first_rank(chunks)
        with control.together(), writing(final):
            if control.rank == 0:
                replace(manifest, chunks=[chunk for own in everyone for chunk in own]).write(draft)
                places.commit(draft, final)
                self._mark(final)
        return final

    def prune(self, keep: int, keep_every: int) -> None:
        """Spares the newest `keep`, or all at 0, and the first at or after each multiple of `keep_every`."""
        with self._control.together():
            if keep and self._control.rank == 0:
                found = places.newest_first(self._folder)
                for path in set(found[keep:]) - _milestones(found, keep_every):
                    if places.step_of(path) not in self._spared:
                        places.delete(path)

    def load_newest(self, attempt: Callable[[AnyPath], T]) -> T | None:
        """What `attempt` gives for the newest checkpoint that it finds usable. None for a new run."""
        passed_over: dict[AnyPath, UnusableCheckpointError] = {}
        with self._control.together():
            found = self._candidates() if self._control.rank == 0 else []
        for path in self._control.from_rank(0, found):
            try:
                loaded = attempt(path)
            except UnusableCheckpointError as error:
                passed_over[path] = type(error)(str(error))  # without the traceback, which holds a whole engine
                continue
            self._set_aside(passed_over)
            return loaded
        require(
            not passed_over,
            f"No checkpoint in {self._folder} can be used: {'; '.join(map(str, passed_over.values()))}. "
            "Restore one from a copy, or start again in a new run.dir.",
        )
        return None

    def _candidates(self) -> list[AnyPath]:
        found = places.newest_first(self._folder)
        last = places.last_saved(self._run_dir)
        if last and last.parent != self._folder:
            require(
                found and places.step_of(found[0]) >= places.step_of(last),
                f"This run last saved {last}, which {self._folder} lacks. Copy it there, or set checkpoint.dir back.",
            )
        require(
            found or not (self._run_dir / places.MARKER).exists(),
            f"{self._folder} is empty or gone, though this run has saved there. Restore it, or choose a new run.dir.",
        )
        if self._elsewhere:
            self._claim(has_saved_there=last is not None and last.parent == self._folder)
        return found

    def _claim(self, has_saved_there: bool) -> None:
        """A second run with the same `checkpoint.dir` would resume from the first's checkpoints, and prune them."""
        own = owner = str(self._run_dir.absolute())
        with writing(self._folder):
            with suppress(FileNotFoundError):
                owner = (self._folder / _OWNER).read_bytes().decode(errors="replace").strip()
            require(
                owner == own or has_saved_there,
                f"checkpoint.dir={self._elsewhere} belongs to the run in {owner}. Give each run its own, or delete "
                f"{self._folder / _OWNER} if that run has moved here.",
            )
            if isinstance(self._folder, Path):
                self._folder.mkdir(parents=True, exist_ok=True)
        replace_text(self._folder / _OWNER, f"{own}\n")

    def _mark(self, checkpoint: AnyPath) -> None:
        replace_text(self._run_dir / places.MARKER, f"{checkpoint if self._elsewhere else checkpoint.name}\n")

    def _set_aside(self, passed_over: dict[AnyPath, UnusableCheckpointError]) -> None:
        """Under their old names they would count among those to keep, and block saves of their steps."""
        with self._control.together(), writing(self._folder):
            if self._control.rank == 0:
                for path, error in passed_over.items():
                    aside = places.set_aside(
                        path, "damaged" if isinstance(error, DamagedCheckpointError) else "abandoned"
                    )
                    log.warning(f"Passed over {path.name}, now {aside.name}: {error}.")


def read_manifest(path: AnyPath, control: Control) -> Manifest:
    with control.together():
        return Manifest.read(path)


def load(path: AnyPath, manifest: Manifest, shards: Sequence[Shard], control: Control) -> None:
    """Of the kinds of tensor that the job asks for, such as `weight`, the checkpoint may have none to spare."""
    with control.together():
        read_shards(path, manifest.chunks, shards)
    wanted = set().union(*control.gather_on_first_rank({shard.name for shard in shards}))
    kinds = tuple({name.partition("/")[0] + "/" for name in wanted})
    held = {chunk.name for chunk in manifest.chunks if chunk.name.startswith(kinds) and not is_predictors(chunk.name)}
    with control.together():
        if extra := held - wanted:
            raise InputError(f"{path} holds {min(extra)}, which this model lacks. Use the run's config.yaml.")


def _milestones(checkpoints: list[AnyPath], every: int) -> set[AnyPath]:
    """Of those, newest first, the oldest at or after each multiple of `every`."""
    if not every:
        return set()
    return set({places.step_of(path) // every: path for path in checkpoints if places.step_of(path) >= every}.values())
