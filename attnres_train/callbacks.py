"""What happens after a step, in this order. Every rank runs every callback."""

import logging
import statistics
from dataclasses import dataclass
from typing import Any

from attnres_parallel.groups import Groups
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.typed import as_plain
from attnres_train.data.batch import Batch
from attnres_train.diagnostics import diagnose
from attnres_train.engine import Engine
from attnres_train.monitor.hardware import peak_memory_bytes
from attnres_train.monitor.monitor import Monitor
from attnres_train.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    progress: Progress
    is_last: bool
    batch: Batch
    gradient_norms: list[float] | None  # by sublayer, on steps that are to be diagnosed
    metrics: dict[str, float]  # a callback may add to them

    def is_due(self, every: int) -> bool:
        return every > 0 and self.progress.step % every == 0


@dataclass(frozen=True)
class Validate:
    engine: Engine
    batches: list[Batch]

    def __call__(self, step: Step) -> None:
        if self.batches and (step.is_last or step.is_due(self.engine.config.eval.every)):
            loss_sums, tokens = zip(*map(self.engine.evaluate, self.batches), strict=True)
            step.metrics["val_loss"] = sum(loss_sums) / sum(tokens)


@dataclass(frozen=True)
class Diagnose:
    engine: Engine
    monitor: Monitor | None  # on the first rank

    def __call__(self, step: Step) -> None:
        if step.gradient_norms is None:
            return
        figures, largest_logit = diagnose(self.engine, step.batch)
        if largest_logit is not None:
            step.metrics.setdefault("max_attention_logit", largest_logit)
        if figures.get("entropy"):
            step.metrics["depth_entropy"] = statistics.fmean(figures["entropy"])
        with self.engine.groups.control.together():
            if self.monitor:
                self.monitor.report_depth({"step": step.progress.step, "gradient_norm": step.gradient_norms} | figures)


@dataclass(frozen=True)
class Report:
    monitor: Monitor | None  # on the first rank
    groups: Groups
    every: int

    def __call__(self, step: Step) -> None:
        is_notable = step.progress.skipped_in_a_row or "val_loss" in step.metrics or step.gradient_norms is not None
        if is_notable or step.progress.step == 1 or step.is_last or step.is_due(self.every):
            step.metrics["memory_gib"] = self.groups.control.largest(peak_memory_bytes(self.groups.device)) / 2**30
            with self.groups.control.together():
                if self.monitor:
                    self.monitor.report(step.metrics)


@dataclass
class Save:
    engine: Engine
    checkpoints: Checkpoints
    data: list[dict[str, Any]]
    is_owed: bool = False

    def __call__(self, step: Step) -> None:
        config = self.engine.config
        # Weights that have just given a non-finite gradient must not push a good checkpoint out.
        is_sound = not step.progress.skipped_in_a_row
        self.is_owed |= step.is_due(config.checkpoint.every)
        if step.is_last or (is_sound and self.is_owed):
            self.is_owed = False
            manifest = Manifest(step.progress, as_plain(config), self.data, chunks=[])
            keep = config.checkpoint.keep if is_sound else 0
            log.info(f"Saved {self.checkpoints.save(manifest, self.engine.shards(with_copies=False), keep)}")
