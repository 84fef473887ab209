"""The keys that choose how a step is laid out, which each stage of a recipe may have values of its own for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from attnres_train.config.typed import as_plain, flatten
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.recipe import Recipe, StepRange, with_keys

Keys = Mapping[str, Any]  # values by dotted key

LAYOUT_KEYS = (
    *(f"parallel.{name}" for name in ("tp", "cp", "ep", "pp", "vpp", "schedule", "cuts")),
    "train.micro_batch",
    "train.recompute",
)
STAGE_KEYS = (*LAYOUT_KEYS, "parallel.overlap")


@dataclass(frozen=True)
class PlannedPeriod:
    """The steps of one stage that a run reaches."""

    number: int  # 0 is the stage before the first of `stages`
    name: str
    step_ranges: tuple[StepRange, ...]

    @property
    def config(self) -> Config:
        """The configuration of a step at its largest batch."""
        return self.step_ranges[-1].at_its_batch

    @property
    def batches(self) -> tuple[int, ...]:
        return tuple(step_range.batch for step_range in self.step_ranges)

    @property
    def tokens(self) -> int:
        return sum(step_range.steps * step_range.step_tokens for step_range in self.step_ranges)

    @property
    def flops(self) -> int:
        return self.tokens * training_flops_per_token(self.config)

    @property
    def place(self) -> str:
        """How a message names it."""
        return f"stages.{self.name}" if self.number else "the first stage"


def periods_of(recipe: Recipe) -> list[PlannedPeriod]:
    """Stages that only a run's history still knows are over, and are left out."""
    names = ["first", *recipe.config.stages]
    by_stage = {number: tuple(step_ranges) for number, step_ranges in groupby(recipe.step_ranges, attrgetter("stage"))}
    return [
        PlannedPeriod(number, names[number], step_ranges)
        for number, step_ranges in by_stage.items()
        if number < len(names)
    ]


def values_of(config: Config, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: attrgetter(key)(config) for key in keys}


def with_flat_keys(config: Config, keys: Keys) -> Config:
    return with_keys(config, _nested(keys))


def with_stage_keys(config: Config, by_stage: Mapping[int, Keys]) -> Config:
    """Each stage gets the given `STAGE_KEYS`, and keeps its other values, whatever the stage before it now has."""
    configured = values_of(config, STAGE_KEYS)
    before = first = configured | dict(by_stage.get(0, {}))
    stages = as_plain(config)["stages"]
    for number, stage in enumerate(stages.values(), 1):
        for key in STAGE_KEYS:
            section, name = key.split(".")
            configured[key] = stage[section].pop(name, configured[key])
        stage_keys = configured | dict(by_stage.get(number, {}))
        for key in STAGE_KEYS:
            if _as_text(stage_keys[key]) != _as_text(before[key]):
                section, name = key.split(".")
                stage[section][name] = stage_keys[key]
        before = stage_keys
    return with_keys(config, _nested(first) | {"stages": stages})


def as_overrides(keys: Keys) -> str:
    """As a command line takes them."""
    return " ".join(f"{key}={_as_text(value)}" for key, value in keys.items())


def overrides_between(given: Config, chosen: Config) -> str:
    """What turns the layouts of one recipe into those of the other. The first stage's is always whole."""
    keys = values_of(chosen, LAYOUT_KEYS)
    if not (given.parallel.cuts or chosen.parallel.cuts):
        del keys["parallel.cuts"]
    values = values_of(chosen, LAYOUT_KEYS)
    for name, stage in chosen.stages.items():
        changes = flatten(stage.changes)
        values |= {key: changes[key] for key in LAYOUT_KEYS if key in changes}
        named = changes.keys() | flatten(given.stages[name].changes).keys()
        keys |= {f"stages.{name}.{key}": value for key, value in values.items() if key in named}
    return as_overrides(keys)


def _as_text(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _nested(keys: Keys) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    return nested
