"""A run from its first step to its last: which keys, batch and learning rate each step has.

It follows from the configuration alone, so every rank, every restart and `plan` agree on it.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.traits import MayChange
from attnres_train.config.typed import FrozenDict, as_plain, build, flatten, key_types, patched
from attnres_train.data.config import has_begun, require_rising_starts
from attnres_train.schema.config import Config
from attnres_train.schema.keys import may_change
from attnres_train.schema.sections import HistoryConfig

# Of each group the last that is set counts, so setting one must clear those after it.
ALTERNATIVES = (
    ("train.steps", "train.tokens"),
    ("eval.batches", "eval.tokens"),
    ("optim.warmup_steps", "optim.warmup_tokens"),
    ("optim.decay_fraction", "optim.decay_steps", "optim.decay_tokens"),
)
MOST_STEPS = 10**9
MOST_STEP_RANGES = 10_000


class Schedule(NamedTuple):
    """One warm-up and decay, on the run's clock."""

    origin: float
    length: float
    warmup: float
    decay: float | None


@dataclass(frozen=True)
class StepRange:
    """Consecutive steps with the same keys and batch."""

    first: int
    last: int
    tokens_before: int
    batch: int  # sequences a step, which a ramp keeps below `train.global_batch`
    config: Config  # without stages or history. Step ranges of one stage share the object
    stage: int  # 0 is the one before the first of `stages`
    unit: int | None = None  # the tokens of one tick of the clock, in a run that is measured in tokens
    schedule: Schedule = Schedule(0, 0, 0, None)  # noqa: RUF009
    later: tuple[Config, ...] = ()  # of the stages to come, as the run was configured at the time

    @property
    def step_tokens(self) -> int:
        return self.batch * self.config.train.seq_len

    @property
    def steps(self) -> int:
        return self.last - self.first + 1

    @property
    def at_its_batch(self) -> Config:
        """A run of these steps alone, for `plan` and `verify`."""
        unset: Any = dict.fromkeys(("tokens", "start_batch", "batch_increment", "ramp_tokens"))
        return replace(
            self.config, train=replace(self.config.train, steps=self.steps, global_batch=self.batch, **unset)
        )

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + (step - self.first + 1) * self.step_tokens

    def learning_rate(self, step: int) -> float:
        origin, length, warmup, decay = self.schedule
        return self.config.optim.learning_rate(
            (self.tokens_after(step) / self.unit if self.unit else step) - origin, length, warmup, decay
        )


class Recipe:
    """The step ranges of a run. `config` is the whole configuration, with `train.steps` as it follows from the rest."""

    def __init__(self, config: Config) -> None:
        self.step_ranges: list[StepRange] = []
        first_plan: list[StepRange] = []
        for earlier in config.history.earlier:
            planned = _plan(with_keys(config, earlier.keys), self.step_ranges)
            first_plan = first_plan or planned
            kept = (step_range for step_range in planned if step_range.first <= earlier.until_step)
            self.step_ranges = [
                replace(step_range, last=min(step_range.last, earlier.until_step)) for step_range in kept
            ]
        self.step_ranges = _plan(config, self.step_ranges)
        # Of the samples, as the run was planned at its start. They decide how much is held out, once and for all.
        self.lengths = [step_range.config.train.seq_len for step_range in first_plan or self.step_ranges]
        steps = self.step_ranges[-1].last if config.train.tokens else config.train.steps
        self.config = replace(config, train=replace(config.train, steps=steps))

    def at(self, step: int) -> StepRange:
        """Before the first step the first step range, and after the last step the last."""
        return _at(self.step_ranges, step)

    def step_with(self, token: int) -> int:
        """The step that follows so many tokens, or that has the next one."""
        return _reaching(self.step_ranges, token + 1)

    def from_step(self, step: int) -> list[StepRange]:
        """At least the last."""
        return [step_range for step_range in self.step_ranges if step_range.last >= step] or self.step_ranges[-1:]

    def configs(self, step: int = 1) -> list[Config]:
        """The different ones from that step on."""
        return list({id(step_range.config): step_range.config for step_range in self.from_step(step)}.values())

    def may_jump_at(self, step: int) -> bool:
        """Whether keys change there that may move the loss by more than a spike does."""
        before, now = self.at(step - 1).config, self.at(step).config
        return before is not now and _shaping_the_loss(before) != _shaping_the_loss(now)

    @property
    def stage_ends(self) -> set[int]:
        return {
            step_range.last
            for step_range, following in pairwise(self.step_ranges)
            if step_range.stage != following.stage
        }

    def check_layout(self, world: int, step: int = 1) -> None:
        names = ["", *(f"In stages.{name}, " for name in self.config.stages)]
        for step_range in self.from_step(step):
            with _blaming(names[step_range.stage] if step_range.stage < len(names) else ""):
                multiple = step_range.config.layout(world).dp * step_range.config.train.micro_batch
                require(
                    step_range.batch % multiple == 0,
                    f"The batch ramp gives step {step_range.first} {step_range.batch} sequences. Make "
                    f"train.start_batch and train.batch_increment multiples of {multiple}: train.micro_batch x the "
                    "data-parallel size.",
                )


def with_keys(config: Config, changes: dict[str, Any]) -> Config:
    return build(Config, patched(as_plain(config), changes, key_types(Config)))


def _cleared_by(keys: Sequence[str]) -> list[str]:
    """The keys that would otherwise override some of those that are set in this order."""
    given = [(group, [key for key in keys if key in group]) for group in ALTERNATIVES]
    return [key for group, chosen in given if chosen for key in group[group.index(chosen[-1]) + 1 :]]


def _shaping_the_loss(config: Config) -> tuple[object, ...]:
    train = config.train
    length = train.tokens or train.steps
    is_separate = bool(config.data.separate_documents)
    return config.optim, config.model.rope, is_separate, length, train.global_batch, train.seq_len


def _stage_configs(config: Config) -> list[Config]:
    require_rising_starts("stages", list(config.stages.values()))
    configs = [replace(config, stages=FrozenDict(), history=HistoryConfig())]
    for name, stage in config.stages.items():
        keys = list(flatten(stage.changes))
        given = [key for key, value in flatten(stage.changes).items() if value is not None]
        with _blaming(f"In stages.{name}, "):
            before = configs[-1]
            if stage.optim.get("schedule", "wsd") != "wsd":  # which alone has these
                before = replace(before, optim=replace(before.optim, decay_steps=None, decay_tokens=None))
            changed = with_keys(before, stage.changes)
            for key in keys:
                require(
                    may_change(key, MayChange.IN_STAGE),
                    f"{key} cannot change within a run. Set it outside the stages.",
                )
            require(
                not (config.data.phases and "weights" in stage.data),
                "data.weights would compete with data.phases. Change the mixture in only one of these ways.",
            )
        for key in _cleared_by(given):
            section, field = key.split(".")
            changed = with_keys(changed, {section: {field: None}})
        configs.append(changed)
    return configs


def _plan(config: Config, past: list[StepRange]) -> list[StepRange]:
    """The run as `config` would finish it."""
    train = config.train
    configs = _stage_configs(config)
    stages = list(config.stages.values())
    unit = train.global_batch * train.seq_len if train.tokens else None
    step_ranges = list(past)
    while True:
        done = step_ranges[-1].last if step_ranges else 0
        tokens = step_ranges[-1].tokens_after(done) if step_ranges else 0
        stage = sum(has_begun(stage, done + 1, tokens) for stage in stages)
        batch, rise = configs[stage].train.batch_after(tokens)
        size = batch * configs[stage].train.seq_len
        left = -((tokens - train.tokens) // size) if train.tokens else train.steps - done
        if left <= 0:
            break
        limits = [left] if rise == math.inf else [left, -((tokens - int(rise)) // size)]
        for following in stages[stage : stage + 1]:
            first = following.first_step
            limits.append(first - 1 - done if first else -((tokens - (following.after_tokens or 0)) // size))
        later = tuple(configs[stage + 1 :])
        step_ranges.append(
            StepRange(done + 1, done + min(limits), tokens, batch, configs[stage], stage, unit, later=later)
        )
        require(
            step_ranges[-1].last <= MOST_STEPS,
            f"train.tokens={train.tokens} takes over {MOST_STEPS:,} steps. Lower it.",
        )
        require(
            len(step_ranges) <= MOST_STEP_RANGES,
            f"The batch ramp rises over {MOST_STEP_RANGES:,} times. Raise train.batch_increment.",
        )
    starts = (
        stage.first_step or _reaching(step_ranges, stage.after_tokens or 0) + 1
        for stage in stages
        if stage.restart_schedule
    )
    bounds = [1, *(step for step in starts if step <= step_ranges[-1].last), step_ranges[-1].last + 1]
    for number, step_range in enumerate(step_ranges[len(past) :], len(past)):
        place = bisect_right(bounds, step_range.first)
        step_ranges[number] = replace(
            step_range, schedule=_schedule(step_range, step_ranges, bounds[place - 1] - 1, bounds[place] - 1)
        )
    return step_ranges


def _schedule(current: StepRange, step_ranges: list[StepRange], before: int, last: int) -> Schedule:
    """Of the steps after `before`. The clock counts steps, or in a run measured in tokens, full batches of those."""

    def tokens(step: int) -> int:
        return _at(step_ranges, step).tokens_after(step)

    def clock(step: int) -> float:
        return tokens(step) / current.unit if current.unit else step

    optim = current.config.optim
    warm = (
        before + optim.warmup_steps
        if optim.warmup_tokens is None
        else _reaching(step_ranges, tokens(before) + optim.warmup_tokens)
    )
    stable = None if optim.decay_steps is None else last - optim.decay_steps
    if optim.decay_tokens is not None:
        stable = _reaching(step_ranges, tokens(last) - optim.decay_tokens + 1) - 1
    decay = None if stable is None else clock(last) - clock(stable)
    return Schedule(clock(before), clock(last) - clock(before), clock(warm) - clock(before), decay)


def _at(step_ranges: list[StepRange], step: int) -> StepRange:
    return step_ranges[max(0, bisect_right(step_ranges, step, key=lambda step_range: step_range.first) - 1)]


def _reaching(step_ranges: list[StepRange], tokens: int) -> int:
    """The first step after which the run has so many tokens."""
    reached = step_ranges[
        max(0, bisect_right(step_ranges, tokens, key=lambda step_range: step_range.tokens_before) - 1)
    ]
    return reached.first - 1 - (reached.tokens_before - tokens) // reached.step_tokens


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}{error}") from None
