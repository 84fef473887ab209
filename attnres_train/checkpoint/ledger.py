"""Which checkpoints a run has written, and which of those it keeps for good. It deletes and moves no others."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint import places
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.typed import build
from attnres_train.files.disk import replace_text, unreadable
from attnres_train.files.last_checkpoint import has_saved
from attnres_train.files.remote import AnyPath
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe

LEDGER = "saved.json"  # in `run.dir`


@dataclass
class Ledger:
    """A step is entered before its first file is written, and taken out after its last is deleted."""

    steps: set[int] = field(default_factory=set)
    for_good: set[int] = field(default_factory=set)
    writer: str = ""  # the job that has last taken the run over

    @classmethod
    def read(cls, run_dir: Path, store: AnyPath) -> "Ledger":
        path = run_dir / LEDGER
        try:
            content = json.loads(path.read_bytes())
            return cls(set(map(int, content["steps"])), set(map(int, content["for_good"])), content["writer"])
        except FileNotFoundError:
            return cls._from_store(store) if has_saved(run_dir) else cls()
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and it is made anew from the checkpoints.") from None
        except OSError as error:
            raise unreadable(path, error) from None

    def write(self, run_dir: Path) -> None:
        content = {"steps": sorted(self.steps), "for_good": sorted(self.for_good & self.steps), "writer": self.writer}
        replace_text(run_dir / LEDGER, json.dumps(content) + "\n")

    def keep_for_good(self, every: int, spared: Collection[int]) -> None:
        """Marks the `spared` steps, and the first at or after each multiple of `every`."""
        self.for_good |= self.steps.intersection(spared) | _milestones(self.steps, every)

    @classmethod
    def _from_store(cls, store: AnyPath) -> "Ledger":
        """For a run that has saved without a ledger. Each checkpoint's own keys say whether it was meant to stay."""
        ledger = cls({places.step_of(path) for path in places.written_like_ours(store)})
        for step in ledger.steps:
            with suppress(InputError):
                config = build(Config, Manifest.read(store / places.name_of(step)).config)
                if step in Recipe(config).stage_ends | _milestones(ledger.steps, config.checkpoint.for_good_every):
                    ledger.for_good.add(step)
        return ledger


def _milestones(steps: set[int], every: int) -> set[int]:
    if not every:
        return set()
    return set({step // every: step for step in sorted(steps, reverse=True) if step >= every}.values())
