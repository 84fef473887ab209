"""A run's checkpoints: saving, pruning, and finding the one to go on from."""

import logging
import os
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.checkpoint import owner, places
from attnres_train.checkpoint.ledger import Ledger
from attnres_train.checkpoint.storage import (
    DamagedCheckpointError,
    Manifest,
    UnusableCheckpointError,
    read_shards,
    write_archive,
    write_shards,
)
from attnres_train.files.disk import writing
from attnres_train.files.last_checkpoint import FOLDER, has_saved, last_saved, record_save
from attnres_train.files.remote import AnyPath, any_path
from attnres_train.model.mtp.spec import is_predictors

log = logging.getLogger(__name__)

T = TypeVar("T")
_NONCE = uuid.uuid4().hex[:12]  # containers give their processes the same numbers


class Checkpoints:
    """Saves, prunes and loads. All ranks call each method together, and get the same result or the same error."""

    def __init__(
        self,
        run_dir: Path,
        control: Control,
        elsewhere: str | None = None,
        spared: Collection[int] = (),
        keep_every: int = 0,
        tokenizer: bytes = b"",
    ) -> None:
        """`elsewhere` is `checkpoint.dir`, and `tokenizer` is the archive that rank 0 puts into every checkpoint.

        The checkpoints of the `spared` steps are kept for good, as is the first from each multiple of `keep_every` on.
        """
        self._run_dir = run_dir
        self._control = control
        self._elsewhere = elsewhere
        self._spared = spared
        self._tokenizer = tokenizer
        self._keep_every = keep_every
        folder = any_path(elsewhere) if elsewhere else run_dir / FOLDER
        self._folder = folder.absolute() if elsewhere and isinstance(folder, Path) else folder

    def save(self, manifest: Manifest, shards: Sequence[Shard]) -> AnyPath:
        """`shards` are on the host."""
        control = self._control
        final = self._folder / places.name_of(manifest.progress.step)
        draft = places.draft_of(final)
        with control.error_guard(), writing(draft):
            if control.rank == 0:
                self._begin(final)
        with control.error_guard():
            chunks = write_shards(draft / f"rank_{control.rank:05d}.safetensors", shards)
        everyone = control.gather_on_first_rank(chunks)
        with control.error_guard(), writing(final):
            if control.rank == 0:
                chunks = [chunk for rank_chunks in everyone for chunk in rank_chunks]
                replace(manifest, chunks=chunks, tokenizer_crc32=write_archive(draft, self._tokenizer)).write(draft)
                places.commit(draft, final)
                self._mark(final)
        return final

    def prune(self, keep: int) -> None:
        """Spares the newest `keep`, or all at 0, and those that are kept for good."""
        with self._control.error_guard(), writing(self._folder):
            if keep and self._control.rank == 0:
                ledger = self._ledger()
                ledger.keep_for_good(self._keep_every, self._spared)
                present = (step for step in sorted(ledger.steps, reverse=True) if places.is_present(self._path(step)))
                newest = set(islice(present, keep))
                for step in ledger.steps - ledger.for_good - newest:
                    if places.delete(self._path(step)):
                        ledger.steps.remove(step)
                ledger.write(self._run_dir)

    def load_newest(self, attempt: Callable[[AnyPath], T]) -> T | None:
        """What `attempt` gives for the newest checkpoint that it finds usable. None for a new run."""
        passed_over: dict[AnyPath, UnusableCheckpointError] = {}
        with self._control.error_guard():
            found = self._candidates() if self._control.rank == 0 else []
        for path in self._control.from_rank(0, found):
            try:
                loaded = attempt(path)
            except UnusableCheckpointError as error:
                passed_over[path] = type(error)(str(error))  # without the traceback, which holds a whole engine
                continue
            self._take_over(passed_over)
            return loaded
        require(
            not passed_over,
            f"No checkpoint in {self._folder} can be used: {'; '.join(map(str, passed_over.values()))}. "
            "Restore one from a copy, or start again in a new run.dir.",
        )
        self._take_over({})
        return None

    def _path(self, step: int) -> AnyPath:
        return self._folder / places.name_of(step)

    def _ledger(self) -> Ledger:
        """To change the store by. Another run may have been given the store since the last save."""
        owner.require_owner(self._folder, self._run_dir)
        ledger = Ledger.read(self._run_dir, self._folder)
        if ledger.writer not in ("", _this_job()):  # which only a file system without locks allows
            raise RunError(f"Another job has taken over run.dir={self._run_dir}, so this one ends without saving.")
        # A save that was interrupted has left the last entry.
        while ledger.steps and not places.is_present(last := self._path(max(ledger.steps))) and places.delete(last):
            ledger.steps.remove(places.step_of(last))
        ledger.for_good &= ledger.steps
        return ledger

    def _begin(self, final: AnyPath) -> None:
        self._run_dir.mkdir(parents=True, exist_ok=True)
        ledger = self._ledger()
        if places.is_taken(final):
            raise RunError(f"{final} holds files that this run has not written. Move them, and run the command again.")
        ledger.steps.add(places.step_of(final))
        ledger.keep_for_good(self._keep_every, self._spared)
        ledger.write(self._run_dir)
        if isinstance(draft := places.draft_of(final), Path):
            draft.mkdir(parents=True, exist_ok=True)

    def _candidates(self) -> list[AnyPath]:
        owner.require_owner(self._folder, self._run_dir)
        found = places.newest_first(self._folder)
        last = last_saved(self._run_dir)
        if last and last.parent != self._folder:
            require(
                found and places.step_of(found[0]) >= places.step_of(last),
                f"This run last saved {last}, which {self._folder} lacks. Copy it there, or set checkpoint.dir back.",
            )
        require(
            found or not has_saved(self._run_dir),
            f"{self._folder} is empty or gone, though this run has saved there. Restore it, or choose a new run.dir.",
        )
        written_steps = Ledger.read(self._run_dir, self._folder).steps
        for path in places.named_like_checkpoints(self._folder):  # older ones than ours are in nobody's way
            if path in found:
                break
            is_interrupted_save = places.step_of(path) in written_steps and path == self._path(places.step_of(path))
            require(is_interrupted_save or not places.is_taken(path), _foreign(path))
        return found

    def _mark(self, checkpoint: AnyPath) -> None:
        record_save(self._run_dir, checkpoint, bool(self._elsewhere))

    def _take_over(self, passed_over: dict[AnyPath, UnusableCheckpointError]) -> None:
        """Claims the store. Under their old names, those passed over would block the saves of their steps."""
        with self._control.error_guard(), writing(self._folder):
            if self._control.rank == 0:
                ledger = Ledger.read(self._run_dir, self._folder)
                written = set(map(self._path, ledger.steps))
                for path, error in passed_over.items():
                    require(path in written, f"{error}. {_foreign(path)}")
                owner.claim(self._folder, self._run_dir)
                replace(ledger, writer=_this_job()).write(self._run_dir)
                for path, error in passed_over.items():
                    aside = places.set_aside(
                        path, "damaged" if isinstance(error, DamagedCheckpointError) else "abandoned"
                    )
                    log.warning(f"Passed over {path.name}, now {aside.name}: {error}.")


def _this_job() -> str:
    return f"{os.getpid()}-{_NONCE}"


def _foreign(path: AnyPath) -> str:
    return f"{path} is no checkpoint that this run has written. Move it, or give the run a checkpoint.dir of its own."


def read_manifest(path: AnyPath, control: Control) -> Manifest:
    with control.error_guard():
        return Manifest.read(path)


def load(path: AnyPath, manifest: Manifest, shards: Sequence[Shard], control: Control) -> None:
    """Of the kinds of tensor that the job asks for, such as `weight`, the checkpoint may have none to spare."""
    with control.error_guard():
        read_shards(path, manifest.chunks, shards)
    wanted = set().union(*control.gather_on_first_rank({shard.name for shard in shards}))
    kinds = tuple({name.partition("/")[0] + "/" for name in wanted})
    held = {chunk.name for chunk in manifest.chunks if chunk.name.startswith(kinds) and not is_predictors(chunk.name)}
    with control.error_guard():
        if extra := held - wanted:
            raise InputError(f"{path} holds {min(extra)}, which this model lacks. Use the run's config.yaml.")
