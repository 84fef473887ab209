"""Our own callbacks, in the order in which they run."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from attnres_train.checkpoint.progress import Progress
from attnres_train.data.batch import Batch
from attnres_train.data.corpus import Corpus, short_hash
from attnres_train.data.loader import validation_batches
from attnres_train.monitor.hardware import peak_memory_bytes
from attnres_train.monitor.monitor import Monitor
from attnres_train.training.callback import Callback
from attnres_train.training.diagnostics import diagnose
from attnres_train.training.engine import Engine
from attnres_train.training.interval import Interval, interval_metrics
from attnres_train.training.layers import Figures, LayerProbe, joined
from attnres_train.training.leg import Leg
from attnres_train.training.sources import planned_epochs


def is_multiple(step: int, every: int) -> bool:
    """An interval of 0 means never."""
    return every > 0 and step % every == 0


@dataclass
class Step:
    """A finished step, as the callbacks see it."""

    progress: Progress
    batch: Batch
    metrics: dict[str, float]  # a callback may add to them
    gradient_norms: list[float] | None  # by sublayer, on steps that are to be diagnosed
    is_planned_end: bool
    stop_reason: str | None  # a request to stop now, when time may be short
    is_measured: bool = False  # by layer
    ends_leg: bool = False  # the next step needs another engine
    has_news: bool = False  # a callback has logged something, so the step gets a row

    @property
    def is_last(self) -> bool:
        return self.is_planned_end or self.stop_reason is not None

    @property
    def was_skipped(self) -> bool:
        return self.progress.skipped_in_a_row > 0

    def is_multiple_of(self, every: int) -> bool:
        return is_multiple(self.progress.step, every)


class Periodic(Callback, ABC):
    """Runs after some steps. Unlike a user's callback, it sees all of the step."""

    may_be_slow: ClassVar[bool]  # and so gets `run.slow_timeout_seconds`

    def after_step(self, trainer: Any) -> None:
        if self.is_due(trainer.latest):
            if self.may_be_slow:
                trainer.be_patient()
            self.run(trainer.latest)

    @abstractmethod
    def is_due(self, step: Step) -> bool: ...

    @abstractmethod
    def run(self, step: Step) -> None: ...


class Validate(Periodic):
    """Adds the validation loss to the step's metrics."""

    may_be_slow: ClassVar = True

    def __init__(self, engine: Engine, corpus: Corpus) -> None:
        self._engine = engine
        config = engine.config
        rows = engine.rows(config.train.global_batch)
        sources = corpus.validation if config.eval.every else {}
        counts = {
            name: min(len(samples), config.eval.samples_each(len(sources), config.train))
            for name, samples in sources.items()
        }
        self._data = corpus.validation_id
        is_separate = bool(config.data.separate_documents)
        self._set = short_hash((self._data, config.train.seq_len, sorted(counts.values()), is_separate))
        self._is_named = bool(config.data.val_sets)
        self._packed = {name for name, samples in sources.items() if any(file.mask for file, _ in samples.spans)}
        self._sizes = {name: samples.tokens for name, samples in sources.items()}
        with engine.groups.control.together():
            self._batches = {
                name: validation_batches(samples, counts[name], config.train.global_batch, rows)
                for name, samples in sources.items()
            }

    def is_due(self, step: Step) -> bool:
        is_time = step.is_multiple_of(self._engine.config.eval.every) and not step.stop_reason
        return bool(self._batches) and (step.is_planned_end or is_time)

    def run(self, step: Step) -> None:
        losses = {}
        for name, batches in self._batches.items():
            loss_sums, tokens = zip(
                *(self._engine.evaluate(each, name in self._packed) for each in batches), strict=True
            )
            losses[name] = sum(loss_sums) / sum(tokens) if sum(tokens) else math.nan
        step.metrics["val_loss"] = statistics.fmean(losses.values(), self._sizes.values())
        step.metrics["val_set"] = self._set
        step.metrics["val_data"] = self._data
        if len(losses) > 1 or self._is_named:
            step.metrics.update({f"val_loss/{name}": loss for name, loss in losses.items()})


@dataclass(frozen=True)
class Diagnose(Periodic):
    """Measures and reports the flow through depth."""

    may_be_slow: ClassVar = True

    engine: Engine
    monitor: Monitor | None  # on the first rank

    def is_due(self, step: Step) -> bool:
        return step.gradient_norms is not None

    def run(self, step: Step) -> None:
        figures, largest_logit = diagnose(self.engine, step.batch)
        if largest_logit is not None:
            step.metrics.setdefault("max_attention_logit", largest_logit)
        if figures.get("entropy"):
            step.metrics["depth_entropy"] = statistics.fmean(figures["entropy"])
        if self.monitor:
            self.monitor.report_depth({"step": step.progress.step, "gradient_norm": step.gradient_norms} | figures)


@dataclass
class Report(Periodic):
    """Logs the step's metrics, with what the ranks have summed since the last row."""

    may_be_slow: ClassVar = False
    monitor: Monitor | None  # on the first rank
    leg: Leg
    first_step: int  # of this leg

    def __post_init__(self) -> None:
        self.probe = LayerProbe(self.leg.engine)
        self.interval = Interval(pipeline_rank=self.leg.engine.groups.pp.rank())
        self._planned_epochs = planned_epochs(self.leg.recipe, self.leg.corpus) if self.monitor else []

    def is_planned(self, number: int) -> bool:
        """Whether that step gets a row whatever happens in it."""
        return number == self.first_step or is_multiple(number, self.leg.config.log.every)

    def is_due(self, step: Step) -> bool:
        has_news = step.has_news or step.was_skipped or "val_loss" in step.metrics or step.gradient_norms is not None
        return step.is_last or step.ends_leg or has_news or self.is_planned(step.progress.step)

    def run(self, step: Step) -> None:
        groups = self.leg.engine.groups
        step.metrics["memory_gib"] = groups.control.largest(peak_memory_bytes(groups.device)) / 2**30
        by_layer = (self.probe.squares(), self.probe.routing()) if step.is_measured else ({}, {})
        everyone = groups.control.gather_on_first_rank((self.interval, *by_layer))
        self.interval = Interval(self.interval.link_share, self.interval.pipeline_rank)
        if self.monitor:
            self._report(self.monitor, step, *zip(*everyone, strict=True))

    def _report(
        self,
        monitor: Monitor,
        step: Step,
        intervals: Sequence[Interval],
        squares: Sequence[Figures],
        routings: Sequence[Figures],
    ) -> None:
        number = step.progress.step
        used = {source.name: source.used(step.progress.data) for source in self.leg.corpus.sources}
        for name, (tokens, epochs) in used.items():
            step.metrics |= {f"data/tokens/{name}": tokens, f"data/epochs/{name}": epochs}
        step.metrics |= interval_metrics(intervals)
        layers = joined(squares, routings)
        monitor.report(step.metrics, layers)

        alerts = monitor.alerts
        alerts.check_routers(
            number, layers.get("idle_experts", {}), self.leg.config, self.leg.recipe.at(number).step_tokens
        )
        alerts.check_ranks(number, [each.times() for each in intervals])
        for (name, (_, epochs)), planned in zip(used.items(), self._planned_epochs, strict=True):
            alerts.check_source(number, name, epochs, planned)


@dataclass
class Save(Periodic):
    """Writes checkpoints."""

    may_be_slow: ClassVar = True

    leg: Leg
    _is_owed: bool = False
    _saved_step: int = 0

    def is_due(self, step: Step) -> bool:
        # Weights that have just given a bad step must not push a good checkpoint out, so the save is put off.
        checkpoint = self.leg.config.checkpoint
        self._is_owed |= step.is_multiple_of(checkpoint.every) or step.is_multiple_of(checkpoint.keep_every)
        return step.is_last or step.ends_leg or (self._is_owed and not step.was_skipped)

    def run(self, step: Step) -> None:
        if step.progress.step == self._saved_step:
            return
        self._is_owed = False
        self._saved_step = step.progress.step
        checkpoint = self.leg.config.checkpoint
        keep = 0 if step.was_skipped else checkpoint.keep  # 0 keeps all
        self.leg.saver.start(self.leg.manifest(step.progress), keep, step.is_last)
        if step.is_last or step.ends_leg or not checkpoint.background:
            self.leg.saver.wait()
