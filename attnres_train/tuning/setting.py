"""A point of the search: values for the keys that change a step's speed, and not what it learns."""

from dataclasses import dataclass, replace
from typing import Any

from attnres_train.planning.stage_keys import (
    STAGE_KEYS,
    Keys,
    PlannedPeriod,
    values_of,
    with_flat_keys,
    with_stage_keys,
)
from attnres_train.schema.config import Config

SHARED_KEYS = ("train.compile", "train.fast_paths", "model.backend", "model.fp8")  # which no stage may change
TUNED_KEYS = (*STAGE_KEYS, *SHARED_KEYS)


@dataclass(frozen=True)
class Setting:
    """Values as JSON has them, so that those of a stored trial compare equal."""

    shared: dict[str, Any]
    by_stage: dict[int, dict[str, Any]]

    @classmethod
    def given(cls, config: Config, periods: list[PlannedPeriod], device_type: str) -> "Setting":
        """The configuration's own, with the device's defaults spelled out."""
        paths = frozenset.intersection(*(period.config.fast_paths_on(device_type) for period in periods))
        spelled_out = {"train.compile": config.train.compiles_on(device_type), "train.fast_paths": sorted(paths)}
        by_stage = {period.number: _plain(values_of(period.config, STAGE_KEYS)) for period in periods}
        return cls(values_of(config, SHARED_KEYS) | spelled_out, by_stage)

    def keys_in(self, stage: int) -> dict[str, Any]:
        return self.by_stage[stage] | self.shared

    def changed(self, stage: int, keys: Keys) -> "Setting":
        """Those of `keys` that are shared change for all stages."""
        keys = _plain(keys)
        stage_keys = self.by_stage[stage] | {key: value for key, value in keys.items() if key in STAGE_KEYS}
        shared = self.shared | {key: value for key, value in keys.items() if key in SHARED_KEYS}
        return replace(self, shared=shared, by_stage=self.by_stage | {stage: stage_keys})

    def applied_to(self, config: Config) -> Config:
        # Without fast paths in between, since the given ones may not go with the new layout.
        laid_out = with_stage_keys(with_flat_keys(config, {"train.fast_paths": []}), self.by_stage)
        return with_flat_keys(laid_out, self.shared)


def plain_keys(setting: Setting) -> dict[str, Any]:
    """The path that the others are checked against. A run's own FP8 stays, and with it the back end that defines it."""
    backend = setting.shared["model.backend"] if setting.shared["model.fp8"] else "torch"
    return {"train.compile": False, "train.fast_paths": [], "model.backend": backend, "parallel.overlap": False}


def _plain(keys: Keys) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
