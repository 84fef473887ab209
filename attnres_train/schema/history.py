"""Records the keys that a restart changes, so that the run's saved configuration repeats the whole run."""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.world import launcher_rank
from attnres_train.config.traits import History
from attnres_train.config.typed import FrozenDict, as_plain, defaults, flatten, key_types
from attnres_train.files.last_checkpoint import has_saved
from attnres_train.schema.config import Config
from attnres_train.schema.keys import in_effect, is_non_semantic, traits_of
from attnres_train.schema.recipe import with_keys
from attnres_train.schema.sections import EarlierPeriod, HistoryConfig

log = logging.getLogger(__name__)


def with_history(config: Config, old: Config, step: int, skipped: list[list[int]]) -> Config:
    """Returns `config` as it goes on after `step` of a run that had the configuration `old`."""
    then = [(min(entry.until_step, step), with_keys(old, entry.keys)) for entry in old.history.earlier]
    coming = [
        (entry.until_step, with_keys(config, entry.keys)) for entry in config.history.earlier if entry.until_step > step
    ]
    periods = dict(reversed([*then, (step, old), *coming]))  # of those that end alike, the first counts
    earlier: list[EarlierPeriod] = []
    now = as_plain(config)
    for until, configured in sorted(periods.items(), reverse=True):
        keys = _differences(as_plain(configured), now)
        if until and keys != (earlier[0].keys if earlier else {}):
            earlier.insert(0, EarlierPeriod(until, FrozenDict(keys)))
    windows = tuple(dict.fromkeys([*config.data.skip_steps, *map(tuple, skipped)]))
    history = HistoryConfig(tuple(earlier), checksum_of(config) if earlier else None)
    return replace(config, history=history, data=replace(config.data, skip_steps=windows))


def without_stale_history(config: Config) -> Config:
    """Whoever changes a saved configuration means the new values from the first step on."""
    if config.history.earlier and config.history.checksum != checksum_of(config):
        goes_on = config.checkpoint.fork_from or has_saved(Path(config.run.dir))
        if not goes_on and launcher_rank() == 0:  # a checkpoint brings its own
            log.warning(
                "warning: keys differ from the saved run's, so its `history` is dropped, and these values apply from "
                "the first step. To repeat that run, set them back."
            )
        return replace(config, history=HistoryConfig())
    return config


def checksum_of(config: Config) -> str:
    """Covers the keys that differ from their defaults, so that a later release's new keys do not count."""
    changes = flatten(_differences(as_plain(config), json.loads(json.dumps(defaults(Config)))))
    if config.train.tokens:  # from which the steps follow
        changes.pop("train.steps", None)
    if changes.get("residual.query_lr_multiplier") == 1:  # the default of the release that wrote the first checksums
        del changes["residual.query_lr_multiplier"]
    checked = {}
    for key, value in changes.items():
        changed = key.split(".", 2)[-1] if key.startswith("stages.") else key
        if value != {} and History.UNCHECKED not in traits_of(changed) and not is_non_semantic(changed):
            checked[key] = value
    return f"crc32:{zlib.crc32(json.dumps(checked, sort_keys=True).encode()):08x}"


def _differences(values: Mapping[str, Any], others: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns those of the nested `values` that differ from `others` and change what is learned."""
    found = {}
    for name, value in values.items():
        key = prefix + name
        if key not in key_types(Config):
            if within := _differences(value, others.get(name, {}), f"{key}."):
                found[name] = within
        elif in_effect(key, value) == in_effect(key, others.get(name)):
            continue
        elif not is_non_semantic(key) and History.TIMELESS not in traits_of(key):
            found[name] = value
    return found
