"""Records the keys that a restart changes, so that the run's saved configuration repeats the whole run."""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.world import launcher_rank
from attnres_train.config.typed import FrozenDict, as_plain, defaults, flatten, key_types
from attnres_train.schema.config import Config
from attnres_train.schema.incidental import VALIDATION_KEYS, in_effect, is_incidental
from attnres_train.schema.recipe import with_keys
from attnres_train.schema.sections import EarlierPeriod, HistoryConfig

log = logging.getLogger(__name__)

# These describe the whole run already.
_TIMELESS = ("history", "checkpoint.", "data.skip_steps", "data.allow_changes", "residual.like_sum")
# A run may be repeated with other values of these.
_UNCHECKED = ("run.seed", "data.paths", "data.sources", "data.val_paths", "data.val_sets", *VALIDATION_KEYS)


def with_history(config: Config, old: Config, step: int, skipped: list[list[int]]) -> Config:
    """`config` as it goes on after `step` of a run that had the configuration `old`."""
    then = [(min(period.until_step, step), with_keys(old, period.keys)) for period in old.history.earlier]
    coming = [
        (period.until_step, with_keys(config, period.keys))
        for period in config.history.earlier
        if period.until_step > step
    ]
    periods = dict(reversed([*then, (step, old), *coming]))  # of those that end alike, the first counts
    earlier: list[EarlierPeriod] = []
    now = as_plain(config)
    for until, period_config in sorted(periods.items(), reverse=True):
        keys = _differences(as_plain(period_config), now)
        if until and keys != (earlier[0].keys if earlier else {}):
            earlier.insert(0, EarlierPeriod(until, FrozenDict(keys)))
    windows = tuple(dict.fromkeys([*config.data.skip_steps, *map(tuple, skipped)]))
    history = HistoryConfig(tuple(earlier), checksum_of(config) if earlier else None)
    return replace(config, history=history, data=replace(config.data, skip_steps=windows))


def without_stale_history(config: Config) -> Config:
    """Whoever changes a saved configuration means the new values from the first step on."""
    if config.history.earlier and config.history.checksum != checksum_of(config):
        goes_on = config.checkpoint.fork_from or Path(config.run.dir, "last_checkpoint").exists()
        if not goes_on and launcher_rank() == 0:  # a checkpoint brings its own
            log.warning(
                "warning: keys differ from the saved run's, so its `history` is dropped, and these values apply from "
                "the first step. To repeat that run, set them back."
            )
        return replace(config, history=HistoryConfig())
    return config


def checksum_of(config: Config) -> str:
    """Of the keys that differ from their defaults, so that a later release's new keys do not count."""
    differences = flatten(_differences(as_plain(config), json.loads(json.dumps(defaults(Config)))))
    ignored = (*_UNCHECKED, *["train.steps"] * bool(config.train.tokens))
    checked = {}
    for key, value in differences.items():
        changed = key.split(".", 2)[-1] if key.startswith("stages.") else key
        if value != {} and not changed.startswith(ignored) and not is_incidental(changed):
            checked[key] = value
    return f"crc32:{zlib.crc32(json.dumps(checked, sort_keys=True).encode()):08x}"


def _differences(values: Mapping[str, Any], others: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Those of `values`, nested, that change what is learned."""
    found = {}
    for name, value in values.items():
        key = prefix + name
        if key not in key_types(Config):
            if within := _differences(value, others.get(name, {}), f"{key}."):
                found[name] = within
        elif in_effect(key, value) == in_effect(key, others.get(name)):
            continue
        elif not is_incidental(key) and not key.startswith(_TIMELESS):
            found[name] = value
    return found
