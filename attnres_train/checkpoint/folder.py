"""A run's `checkpoints/` folder. A checkpoint gets its final name only once it is whole."""

import logging
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from attnres_parallel.control import Control
from attnres_parallel.errors import InputError, require
from attnres_parallel.sharding import Shard
from attnres_train.checkpoint.storage import DamagedCheckpointError, Manifest, read_shards, write_shards
from attnres_train.files import sync, writing

log = logging.getLogger(__name__)


class Checkpoints:
    """All ranks call each method together, and get the same result or the same error."""

    def __init__(self, folder: Path, control: Control) -> None:
        self._folder, self._control = folder, control

    def save(self, manifest: Manifest, shards: Sequence[Shard], keep: int) -> Path:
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
                for old in self._newest_first()[keep:] if keep else []:
                    old.rename(old.with_suffix(".partial"))  # so that a half-deleted one is never tried
                self._delete_leftovers()
        return final

    def load_newest(self, shards: Sequence[Shard], check: Callable[[Manifest], None]) -> Manifest | None:
        """Fills `shards` from the newest whole checkpoint, if `check` accepts it. None for a new run."""
        damaged: dict[Path, DamagedCheckpointError] = {}
        for path in self._control.from_rank(0, self._newest_first()):
            try:
                manifest = self._load(path, shards, check)
            except DamagedCheckpointError as error:
                damaged[path] = error
                continue
            self._set_aside(damaged)
            return manifest
        require(
            not damaged,
            f"No checkpoint in {self._folder} is whole: {'; '.join(map(str, damaged.values()))}. "
            "Restore one from a copy, or start again in a new run.dir.",
        )
        return None

    def _load(self, path: Path, shards: Sequence[Shard], check: Callable[[Manifest], None]) -> Manifest:
        with self._control.together():
            manifest = Manifest.read(path)
            check(manifest)
            read_shards(path, manifest.chunks, shards)
        wanted = self._control.gather_on_first_rank({shard.name for shard in shards})
        with self._control.together():
            if self._control.rank == 0 and (extra := {chunk.name for chunk in manifest.chunks}.difference(*wanted)):
                raise InputError(f"{path} holds {min(extra)}, which this model lacks. Use the run's config.yaml.")
        return manifest

    def _set_aside(self, damaged: dict[Path, DamagedCheckpointError]) -> None:
        """Under their old names they would count among those to keep, and block saves of their steps."""
        with self._control.together(), writing(self._folder):
            for path, error in damaged.items() if self._control.rank == 0 else ():
                aside = path.with_suffix(f".damaged{len(list(self._folder.glob(f'{path.name}.damaged*'))) or ''}")
                path.rename(aside)
                log.warning(f"Passed over {path.name}, now {aside.name}: {error}.")

    def _newest_first(self) -> list[Path]:
        found = [path for path in self._folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)

    def _delete_leftovers(self) -> None:
        for leftover in self._folder.glob("step_*.partial"):
            shutil.rmtree(leftover)
