"""What a rank sums between two logged rows, and the figures that the ranks' sums give together."""

import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from attnres_parallel.runtime.waits import WaitTimer
from attnres_train.data.batch import UNSCORED
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import Drawn
from attnres_train.monitor.alerts import RankTimes
from attnres_train.training.engine import Engine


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

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started

    @contextmanager
    def timing_passes(self, device: torch.device | None) -> Iterator[None]:
        """Given the device, it also measures how much of them is waiting. The body ends with the device idle."""
        before = self.seconds["passes"]
        timer = WaitTimer(device) if device else None
        with self.timing("passes"), timer.timing() if timer else nullcontext():
            yield
        if timer:
            self.link_share = min(1, timer.seconds() / (self.seconds["passes"] - before))

    def add_losses(self, drawn: Drawn, engine: Engine, corpus: Corpus) -> None:
        counts = (drawn.batch.labels != UNSCORED).sum(1).tolist()
        replica_ranks = engine.groups.pp.size() * engine.groups.tp_cp.size()  # which all have these rows
        for number, nats, count in zip(drawn.sources, engine.row_losses, counts, strict=True):
            name = corpus.sources[number].name
            self.nats[name] += nats
            self.tokens[name] += count / replica_ranks

    def times(self) -> RankTimes:
        data, passes, step = (self.seconds[name] / self.steps for name in ("data", "passes", "step"))
        return RankTimes(self.host, self.pipeline_rank, step, data, passes * (1 - self.link_share))


def interval_metrics(intervals: Sequence[Interval]) -> dict[str, float]:
    """From every rank's. Times are a step's, averaged over the interval and the ranks."""
    nats = _sums()
    tokens = _sums()
    for each in intervals:
        for name, count in each.tokens.items():
            nats[name] += each.nats[name]
            tokens[name] += count
    metrics = {f"data/loss/{name}": nats[name] / count for name, count in sorted(tokens.items()) if count}
    if metrics:
        metrics["train/mean_loss"] = sum(nats.values()) / sum(tokens.values())

    times = [each.times() for each in intervals]
    seconds = {
        "data": statistics.fmean(each.data for each in times),
        "compute": statistics.fmean(each.compute for each in times),
        "update": statistics.fmean(each.seconds["update"] / each.steps for each in intervals),
    }
    seconds["links"] = max(0, statistics.fmean(each.step for each in times) - sum(seconds.values()))
    seconds["save"] = statistics.fmean(each.seconds["save"] / each.steps for each in intervals)
    metrics |= {f"perf/{name}_seconds": value for name, value in seconds.items()}
    slowest = max(range(len(times)), key=lambda rank: times[rank].busy)
    return metrics | {"perf/slowest_rank": slowest, "perf/slowest_rank_seconds": times[slowest].busy}
