"""Signs that a run is going wrong. Each warning names the layer, rank or source, and a way out."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from attnres_train.model.moe.config import IDLE_LOAD
from attnres_train.query_rate import default_query_multiplier
from attnres_train.schema.config import Config

T = TypeVar("T")

FEWEST_TOKENS = 16  # that an expert can expect in a step, for its idleness to be more than chance
DOMINANT_WEIGHT = 0.9  # at the queries' default rate, our runs that beat PreNorm reach 0.78
DOMINANT_WEIGHT_OF_FAST_QUERIES = 0.75  # above that rate, those that gained nothing had 0.8 or more
FEWEST_SOURCES = 3  # of a read. With fewer, one may well dominate
FEWEST_READS = 4  # in a shallower model, one source dominates even in runs that beat PreNorm
SATURATED_ENTROPY = 0.3  # nats, as of weights of 0.91 and 0.09. Our runs that beat PreNorm had 0.89 or more
NEARLY_AN_EPOCH = 0.9
SLOWER = 1.25  # than the ranks that do the same work
NOTICEABLE_SHARE = 0.1  # of a step
NOTICEABLE_SECONDS = 0.05
ROWS_IN_A_ROW = 3  # timings are noisy
QUIET_STEPS = 1000  # before the same warning comes again


class RankTimes(NamedTuple):
    """One rank's seconds a step."""

    host: str
    pipeline_rank: int
    step: float
    data: float
    compute: float

    @property
    def busy(self) -> float:
        return self.data + self.compute


class Alerts:
    """Judges what is logged, and passes each warning's title and text to `warn`."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._warned_at: dict[tuple[str, object], int] = {}
        self._streaks: dict[str, dict[int, int]] = {}
        self._repeating: set[str] = set()

    def check_routers(self, step: int, idle: Mapping[str, float], config: Config, tokens: int) -> None:
        """`idle` counts each layer's idle experts, in a step of so many tokens."""
        moe = config.model.moe
        if not idle or moe.top_k == moe.experts or tokens * moe.top_k < FEWEST_TOKENS * moe.experts:
            return
        collapsed = [layer for layer, count in idle.items() if count >= min(moe.experts / 2, moe.experts - moe.top_k)]
        if layers := self._new("router", collapsed, step):
            faster = f"model.moe.bias_rate={2 * moe.bias_rate or 0.001:g} or " if moe.balancing == "sign" else ""
            self._warn(
                "A router has collapsed",
                f"At step {step} the router has collapsed in {', '.join(layers)}: up to "
                f"{max(idle[layer] for layer in layers):.0f} of {moe.experts} experts get under {IDLE_LOAD:.0%} of an "
                f"even share. If that lasts, set {faster}"
                f"model.moe.balance_weight={10 * moe.balance_weight or 0.0001:g}, or warm up for longer.",
            )

    def check_depth(self, step: int, weights: Sequence[Sequence[float]], config: Config) -> None:
        """`weights` has each read's mean weight of each source."""
        are_fast = config.query_lr_multiplier > default_query_multiplier(config.optim.lr)
        dominant = DOMINANT_WEIGHT_OF_FAST_QUERIES if are_fast else DOMINANT_WEIGHT
        for first, kind in enumerate(("attention", "MLP")):
            reads = {
                layer: read_weights
                for layer, read_weights in enumerate(weights[first:-1:2])
                if len(read_weights) >= FEWEST_SOURCES
            }
            shares = {
                layer: max(read_weights) / sum(read_weights)
                for layer, read_weights in reads.items()
                if sum(read_weights) > 0
            }
            narrow = [layer for layer, share in shares.items() if share >= dominant]
            has_collapsed = len(shares) >= FEWEST_READS and statistics.fmean(shares.values()) >= dominant
            if has_collapsed and self._new("depth", [first], step):
                worst = max(narrow, key=shares.__getitem__)
                source = max(range(len(reads[worst])), key=reads[worst].__getitem__)
                how = (
                    f"in the {kind} of layer(s) {', '.join(map(str, narrow))}: layer {worst} gives "
                    f"{shares[worst]:.0%} to {f'its source {source}' if source else 'the embedding'}. Such a model "
                    "may gain nothing over PreNorm"
                )
                self._warn_of_depth(step, how, config)

    def check_saturation(
        self, step: int, weights: Sequence[Sequence[float]], entropies: Sequence[float], config: Config
    ) -> None:
        """Mean weights look even if each token takes another source, so this goes by each read's entropy."""
        counted = [entropies[read] for read, sources in enumerate(weights) if len(sources) >= FEWEST_SOURCES]
        if len(counted) < 2 * FEWEST_READS:
            return
        entropy = statistics.fmean(counted)
        if entropy < SATURATED_ENTROPY and self._new("saturation", [0], step):
            how = f"for each token: their entropy is {entropy:.2f} nats, which leaves the queries little gradient"
            self._warn_of_depth(step, how, config)

    def _warn_of_depth(self, step: int, how: str, config: Config) -> None:
        self._warn(
            "Depth weights have collapsed",
            f"At step {step} the depth weights have collapsed onto one source {how}. "
            f"Try residual.query_lr_multiplier={config.query_lr_multiplier / 5:.3g}.",
        )

    def check_source(self, step: int, name: str, epochs: float, planned: float) -> None:
        if NEARLY_AN_EPOCH <= epochs < planned and planned > 1 and name not in self._repeating:
            self._repeating.add(name)
            self._warn(
                "A source is about to repeat",
                f"At step {step} the source {name} {'is about to repeat' if epochs < 1 else 'is repeating'}: "
                f"{epochs:.2f} epochs are used, of {planned:.2f} in the whole run. If that is not meant, lower its "
                "weight in data.weights, or add a source.",
            )

    def check_ranks(self, step: int, ranks: Sequence[RankTimes]) -> None:
        noticeable = max(NOTICEABLE_SECONDS, NOTICEABLE_SHARE * ranks[0].step)
        by_stage: dict[int, list[float]] = {}
        for timing in ranks:
            by_stage.setdefault(timing.pipeline_rank, []).append(timing.compute)
        usual = {stage: statistics.median_low(times) for stage, times in by_stage.items()}

        def is_slow(times: RankTimes) -> bool:
            return times.compute > max(SLOWER * usual[times.pipeline_rank], usual[times.pipeline_rank] + noticeable)

        for rank in self._lasting("straggler", [rank for rank, times in enumerate(ranks) if is_slow(times)], step)[:1]:
            timing = ranks[rank]
            self._warn(
                "A rank is slow",
                f"At step {step} rank {rank} on {timing.host} is a straggler: it computes for "
                f"{timing.compute:.2f} s a step, where {usual[timing.pipeline_rank]:.2f} s is usual. "
                "Check its GPU's clocks and other processes there, "
                "or resume without that node. With parallel.ep, popular experts do this too.",
            )
        waiting = [rank for rank, times in enumerate(ranks) if times.data > noticeable]
        for rank in self._lasting("loader", waiting, step)[:1]:
            timing = ranks[rank]
            self._warn(
                "The data loader is stalled",
                f"At step {step} the data loader of rank {rank} on {timing.host} is stalled: it waits "
                f"{timing.data:.2f} s of a step's {timing.step:.2f} s. "
                "Check that file system, or copy the data to a faster one and resume.",
            )

    def _lasting(self, kind: str, ranks: list[int], step: int) -> list[int]:
        """Those that have been among `ranks` for some rows, and have had no warning of late."""
        self._streaks[kind] = streaks = {rank: self._streaks.get(kind, {}).get(rank, 0) + 1 for rank in ranks}
        return self._new(kind, [rank for rank in ranks if streaks[rank] >= ROWS_IN_A_ROW], step)

    def _new(self, kind: str, subjects: Sequence[T], step: int) -> list[T]:
        new = [
            subject for subject in subjects if step >= self._warned_at.get((kind, subject), -QUIET_STEPS) + QUIET_STEPS
        ]
        self._warned_at |= {(kind, subject): step for subject in new}
        return new
