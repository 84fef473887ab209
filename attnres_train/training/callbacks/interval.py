"""What a rank sums between two logged rows, and the figures that the ranks' sums give together."""

import socket
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from attnres_parallel.runtime.groups import Groups
from attnres_train.data.batch import UNSCORED
from attnres_train.data.corpus import Corpus
from attnres_train.monitor.alerts import RankTimes
from attnres_train.training.step import Step


def _sums() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class Interval:
    """One rank's sums, which stay on the host."""

    link_share: float = 0  # of the passes' time, in the last step that was measured
    pipeline_rank: int = 0
    host: str = field(default_factory=socket.gethostname)
    steps: int = 0
    seconds: defaultdict[str, float] = field(default_factory=_sums)  # of `step`, `data`, `passes`, `update`, `save`
    nats: defaultdict[str, float] = field(default_factory=_sums)  # by source, of the steps that were applied
    tokens: defaultdict[str, float] = field(default_factory=_sums)  # the scored ones, likewise

    def add(self, step: Step, groups: Groups, corpus: Corpus) -> None:
        self.steps += 1
        for part, seconds in step.seconds.items():
            self.seconds[part] += seconds
        if step.was_skipped:
            return
        counts = (step.loaded.batch.labels != UNSCORED).sum(1).tolist()
        replica_ranks = groups.pp.size() * groups.tp_cp.size()  # which all have these rows
        for number, nats, count in zip(step.loaded.sources, step.result.row_losses, counts, strict=True):
            name = corpus.sources[number].name
            self.nats[name] += nats
            self.tokens[name] += count / replica_ranks

    def times(self) -> RankTimes:
        data, passes, step = (self.seconds[name] / self.steps for name in ("data", "passes", "step"))
        return RankTimes(self.host, self.pipeline_rank, step, data, passes * (1 - self.link_share))


def interval_metrics(intervals: Sequence[Interval]) -> dict[str, float]:
    """Joins every rank's sums. Times are a step's, averaged over the interval and the ranks."""
    nats = _sums()
    tokens = _sums()
    for interval in intervals:
        for name, count in interval.tokens.items():
            nats[name] += interval.nats[name]
            tokens[name] += count
    metrics = {f"data/loss/{name}": nats[name] / count for name, count in sorted(tokens.items()) if count}
    if metrics:
        metrics["train/mean_loss"] = sum(nats.values()) / sum(tokens.values())

    times = [interval.times() for interval in intervals]
    seconds = {
        "data": statistics.fmean(rank.data for rank in times),
        "compute": statistics.fmean(rank.compute for rank in times),
        "update": statistics.fmean(interval.seconds["update"] / interval.steps for interval in intervals),
    }
    seconds["links"] = max(0, statistics.fmean(rank.step for rank in times) - sum(seconds.values()))
    seconds["save"] = statistics.fmean(interval.seconds["save"] / interval.steps for interval in intervals)
    metrics |= {f"perf/{name}_seconds": value for name, value in seconds.items()}
    slowest = max(range(len(times)), key=lambda rank: times[rank].busy)
    return metrics | {"perf/slowest_rank": slowest, "perf/slowest_rank_seconds": times[slowest].busy}
