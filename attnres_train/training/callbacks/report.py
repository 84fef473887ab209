"""Which steps get a row in the log, and what the ranks add to it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from attnres_parallel.runtime.waits import WaitTimer
from attnres_train.checkpoint.progress import Progress
from attnres_train.monitor.hardware import peak_memory_bytes
from attnres_train.monitor.monitor import Monitor
from attnres_train.training.callbacks.base import Part, TrainerCallback, is_multiple
from attnres_train.training.callbacks.interval import Interval, interval_metrics
from attnres_train.training.callbacks.layers import Figures, LayerProbe, joined
from attnres_train.training.period import Period
from attnres_train.training.sources import planned_epochs
from attnres_train.training.step import Step


class _RankReport(NamedTuple):
    """What one rank sends for a row."""

    interval: Interval
    memory_bytes: int
    squares: Figures
    by_hooks: Figures


class Report(TrainerCallback):
    """Logs the step's metrics, with what the ranks have summed since the last row."""

    def __init__(self, period: Period, progress: Progress, monitor: Monitor | None) -> None:
        self._period = period
        self._progress = progress
        self._monitor = monitor
        self._first_step = progress.step + 1
        self._probe = LayerProbe(period.engine)
        self._waits = WaitTimer(period.engine.groups.device)
        self._interval = Interval(pipeline_rank=period.engine.groups.pp.rank())
        self._previous: Step | None = None
        self._planned_epochs = planned_epochs(period.recipe, period.corpus) if monitor else []

    def around(self, part: Part, step: Step) -> AbstractContextManager[object]:
        if part == "passes" and self._is_planned(step):
            return self._waits.timing()
        if part == "update" and self._is_measured_by_layer(step):
            return self._probe.around_update()
        return nullcontext()

    def after_step(self, step: Step) -> None:
        groups, interval = self._period.engine.groups, self._interval
        interval.add(step, groups, self._period.corpus)
        if self._previous:  # which was saved after its turn here
            interval.seconds["save"] += self._previous.seconds["save"]
        self._previous = step
        if self._is_planned(step):
            interval.link_share = min(1, self._waits.seconds() / step.seconds["passes"])
        elif not (step.is_last or step.ends_period or step.has_news or step.was_skipped):
            return

        is_measured = self._is_measured_by_layer(step)
        local = _RankReport(
            interval,
            peak_memory_bytes(groups.device),
            self._probe.squares() if is_measured else {},
            self._probe.by_hooks() if is_measured else {},
        )
        ranks = groups.control.gather_on_first_rank(local)
        self._interval = Interval(interval.link_share, interval.pipeline_rank)
        if self._monitor:
            self._write_row(self._monitor, step, ranks)

    def _is_planned(self, step: Step) -> bool:
        """Whether the step gets a row whatever happens in it."""
        is_time = is_multiple(step.number, self._period.config.log.every)
        return is_time or step.number == self._first_step or step.is_planned_end

    def _is_measured_by_layer(self, step: Step) -> bool:
        return self._period.config.log.by_layer and self._is_planned(step)

    def _write_row(self, monitor: Monitor, step: Step, ranks: Sequence[_RankReport]) -> None:
        step.metrics["memory_gib"] = max(rank.memory_bytes for rank in ranks) / 2**30
        used = {source.name: source.used(self._progress.data) for source in self._period.corpus.sources}
        for name, (tokens, epochs) in used.items():
            step.metrics |= {f"data/tokens/{name}": tokens, f"data/epochs/{name}": epochs}
        step.metrics |= interval_metrics([rank.interval for rank in ranks])
        layers = joined([rank.squares for rank in ranks], [rank.by_hooks for rank in ranks])
        monitor.report(step.metrics, layers)

        alerts = monitor.alerts
        step_tokens = self._period.recipe.at(step.number).step_tokens
        alerts.check_routers(step.number, layers.get("idle_experts", {}), self._period.config, step_tokens)
        alerts.check_ranks(step.number, [rank.interval.times() for rank in ranks])
        for (name, (_, epochs)), planned in zip(used.items(), self._planned_epochs, strict=True):
            alerts.check_source(step.number, name, epochs, planned)
