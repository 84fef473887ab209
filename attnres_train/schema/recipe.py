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
from attnres_train.config.typed import FrozenDict, as_plain, build, flatten, key_types, patched
from attnres_train.data.config import has_begun, require_rising_starts
from attnres_train.schema.config import Config
from attnres_train.schema.sections import HistoryConfig

# What a stage may change, as the beginnings of keys.
_BY_STAGE = (
    "train.seq_len", "train.global_batch", "train.micro_batch", "train.recompute", "data.weights",
    "data.separate_documents", "model.rope_", "model.z_loss", "model.mtp_weight", "model.moe.z_loss",
    "model.moe.bias_rate", "model.moe.balance_weight", "optim.", "parallel.", "eval.",
)  # fmt: skip
_NOT_BY_STAGE = ("optim.name", "optim._target_", "parallel.engine", "parallel.zero", "parallel.offload")
# Of each group the last that is set counts, so setting one must clear those after it.
ALTERNATIVES = (
    ("train.steps", "train.tokens"),
    ("eval.batches", "eval.tokens"),
    ("optim.warmup_steps", "optim.warmup_tokens"),
    ("optim.decay_fraction", "optim.decay_steps", "optim.decay_tokens"),
)
MOST_STEPS = 10**9
MOST_STRETCHES = 10_000


class Schedule(NamedTuple):
    """One warm-up and decay, on the run's clock."""

    origin: float
    length: float
    warmup: float
    decay: float | None


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps with the same keys and batch."""

    first: int
    last: int
    tokens_before: int
    batch: int  # sequences a step, which a ramp keeps below `train.global_batch`
    config: Config  # without stages or history. Stretches of one stage share the object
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
    """The stretches of a run. `config` is the whole configuration, with `train.steps` as it follows from the rest."""

    def __init__(self, config: Config) -> None:
        self.stretches: list[Stretch] = []
        first_plan: list[Stretch] = []
        for earlier in config.history.earlier:
            planned = _plan(with_keys(config, earlier.keys), self.stretches)
            first_plan = first_plan or planned
            kept = (each for each in planned if each.first <= earlier.until_step)
            self.stretches = [replace(each, last=min(each.last, earlier.until_step)) for each in kept]
        self.stretches = _plan(config, self.stretches)
        # Of the samples, as the run was planned at its start. They decide how much is held out, once and for all.
        self.lengths = [each.config.train.seq_len for each in first_plan or self.stretches]
        steps = self.stretches[-1].last if config.train.tokens else config.train.steps
        self.config = replace(config, train=replace(config.train, steps=steps))

    def at(self, step: int) -> Stretch:
        """Before the first step the first stretch, and after the last step the last."""
        return _at(self.stretches, step)

    def step_with(self, token: int) -> int:
        """The step that follows so many tokens, or that has the next one."""
        return _reaching(self.stretches, token + 1)

    def from_step(self, step: int) -> list[Stretch]:
        """At least the last."""
        return [each for each in self.stretches if each.last >= step] or self.stretches[-1:]

    def configs(self, step: int = 1) -> list[Config]:
        """The different ones from that step on."""
        return list({id(each.config): each.config for each in self.from_step(step)}.values())

    def may_jump_at(self, step: int) -> bool:
        """Whether keys change there that may move the loss by more than a spike does."""
        before, now = self.at(step - 1).config, self.at(step).config
        return before is not now and _shaping_the_loss(before) != _shaping_the_loss(now)

    @property
    def stage_ends(self) -> set[int]:
        return {each.last for each, following in pairwise(self.stretches) if each.stage != following.stage}

    def check_layout(self, world: int, step: int = 1) -> None:
        names = ["", *(f"In stages.{name}, " for name in self.config.stages)]
        for each in self.from_step(step):
            with _blaming(names[each.stage] if each.stage < len(names) else ""):
                multiple = each.config.layout(world).dp * each.config.train.micro_batch
                require(
                    each.batch % multiple == 0,
                    f"The batch ramp gives step {each.first} {each.batch} sequences. Make train.start_batch and "
                    f"train.batch_increment multiples of {multiple}: train.micro_batch x the data-parallel size.",
                )


def with_keys(config: Config, changes: dict[str, Any]) -> Config:
    return build(Config, patched(as_plain(config), changes, key_types(Config)))


def _cleared_by(keys: Sequence[str]) -> list[str]:
    """The keys that would otherwise override some of those that are set in this order."""
    given = [(group, [key for key in keys if key in group]) for group in ALTERNATIVES]
    return [key for group, own in given if own for key in group[group.index(own[-1]) + 1 :]]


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
                    key.startswith(_BY_STAGE) and not key.startswith(_NOT_BY_STAGE),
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


def _plan(config: Config, past: list[Stretch]) -> list[Stretch]:
    """The run as `config` would finish it."""
    train = config.train
    configs = _stage_configs(config)
    stages = list(config.stages.values())
    unit = train.global_batch * train.seq_len if train.tokens else None
    stretches = list(past)
    while True:
        done = stretches[-1].last if stretches else 0
        tokens = stretches[-1].tokens_after(done) if stretches else 0
        stage = sum(has_begun(each, done + 1, tokens) for each in stages)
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
        stretches.append(Stretch(done + 1, done + min(limits), tokens, batch, configs[stage], stage, unit, later=later))
        require(
            stretches[-1].last <= MOST_STEPS, f"train.tokens={train.tokens} takes over {MOST_STEPS:,} steps. Lower it."
        )
        require(
            len(stretches) <= MOST_STRETCHES,
            f"The batch ramp rises over {MOST_STRETCHES:,} times. Raise train.batch_increment.",
        )
    starts = (
        each.first_step or _reaching(stretches, each.after_tokens or 0) + 1 for each in stages if each.restart_schedule
    )
    bounds = [1, *(step for step in starts if step <= stretches[-1].last), stretches[-1].last + 1]
    for number, each in enumerate(stretches[len(past) :], len(past)):
        place = bisect_right(bounds, each.first)
        stretches[number] = replace(each, schedule=_schedule(each, stretches, bounds[place - 1] - 1, bounds[place] - 1))
    return stretches


def _schedule(own: Stretch, stretches: list[Stretch], before: int, last: int) -> Schedule:
    """Of the steps after `before`. The clock counts steps, or in a run measured in tokens, full batches of those."""

    def tokens(step: int) -> int:
        return _at(stretches, step).tokens_after(step)

    def clock(step: int) -> float:
        return tokens(step) / own.unit if own.unit else step

    optim = own.config.optim
    warm = (
        before + optim.warmup_steps
        if optim.warmup_tokens is None
        else _reaching(stretches, tokens(before) + optim.warmup_tokens)
    )
    stable = None if optim.decay_steps is None else last - optim.decay_steps
    if optim.decay_tokens is not None:
        stable = _reaching(stretches, tokens(last) - optim.decay_tokens + 1) - 1
    decay = None if stable is None else clock(last) - clock(stable)
    return Schedule(clock(before), clock(last) - clock(before), clock(warm) - clock(before), decay)


def _at(stretches: list[Stretch], step: int) -> Stretch:
    return stretches[max(0, bisect_right(stretches, step, key=lambda each: each.first) - 1)]


def _reaching(stretches: list[Stretch], tokens: int) -> int:
    """The first step after which the run has so many tokens."""
    own = stretches[max(0, bisect_right(stretches, tokens, key=lambda each: each.tokens_before) - 1)]
    return own.first - 1 - (own.tokens_before - tokens) // own.step_tokens


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}{error}") from None
