"""Loads the configuration of one run, or of each run of a sweep."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from os.path import expanduser
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.compose import compose
from attnres_train.config.layers import Layering
from attnres_train.config.overrides import GROUPS, MOST_RUNS, swept_words
from attnres_train.config.secrets import concealed, concealing_errors
from attnres_train.config.typed import FrozenDict, build
from attnres_train.files.remote import is_url
from attnres_train.huggingface.auto import MARK, source_section
from attnres_train.schema.config import Config
from attnres_train.schema.history import without_stale_history
from attnres_train.schema.modes import idle_keys
from attnres_train.schema.recipe import ALTERNATIVES, Recipe

_LAYERING = Layering(Config, ALTERNATIVES)


def load_config(
    overrides: Sequence[str] = (),
    folders: Sequence[str] = (),
    name: str | Mapping[str, Any] | None = None,
    is_trusted: bool = True,
) -> Config:
    """See `compose`."""
    config, idle = _load(overrides, folders, name, is_trusted)
    _require_each_used([idle])
    return config


def _require_each_used(idle_by_run: Sequence[Mapping[str, str]]) -> None:
    for key, complaint in idle_by_run[0].items():
        if all(key in idle for idle in idle_by_run):
            raise InputError(complaint)


@concealing_errors()
def _load(
    overrides: Sequence[str],
    folders: Sequence[str],
    name: str | Mapping[str, Any] | None,
    is_trusted: bool = True,
    subfolder: str = "",
) -> tuple[Config, dict[str, str]]:
    """Also returns the `idle_keys`. A sweep gives each of its runs a `subfolder` of `run.dir`."""
    values, last_set = compose(_LAYERING, overrides, folders, name, is_trusted)
    if isinstance(values["model"], dict) and values["model"].get(MARK):
        values = compose(
            _LAYERING, overrides, folders, name, is_trusted, {"model": source_section(values, subfolder)}
        ).values
        del values["model"][MARK]
    config = build(Config, values)
    require(
        config.model.family or not config.model.source,
        f"model.source={config.model.source} takes effect only with model=auto. Add that.",
    )
    require(
        not is_url(config.run.dir),
        f"run.dir={config.run.dir} must be a folder that all nodes share. Give that URL as checkpoint.dir.",
    )
    if subfolder:
        config = replace(config, run=replace(config.run, dir=f"{config.run.dir}/{subfolder}"))
    recipe = Recipe(without_stale_history(_with_home(config)))
    return recipe.config, idle_keys(recipe.configs(), last_set)


def _with_home(config: Config) -> Config:
    """A shell does not expand `~` after `=` or `[`."""
    data = config.data
    listed: Any = {key: tuple(map(expanduser, getattr(data, key))) for key in ("paths", "val_paths")}
    for key in ("sources", "val_sets"):
        listed[key] = FrozenDict({name: expanduser(entry) for name, entry in getattr(data, key).items()})
    places: Any = {
        key: expanduser(name) for key in ("init_from", "fork_from", "dir") if (name := getattr(config.checkpoint, key))
    }
    return replace(
        config,
        run=replace(config.run, dir=expanduser(config.run.dir)),
        data=replace(data, **listed),
        checkpoint=replace(config.checkpoint, **places),
    )


def load_sweep(overrides: Sequence[str], folders: Sequence[str], name: str | None) -> list[Config]:
    """Hydra's `--multirun`, in which the last swept key varies fastest.

    Each run gets a folder in `run.dir`, unless that is a template.
    """
    alternatives = [swept_words(word) for word in overrides]
    runs = math.prod(len(swept) or 1 for swept in alternatives)
    require(runs <= MOST_RUNS, f"The sweep has over {MOST_RUNS} runs. Give fewer values, or split it.")
    is_template = any(re.match(r"\+*run\.dir=.*\$\{", word) for word in overrides)
    configs = []
    idle_by_run = []
    for words in product(*(swept or [word] for word, swept in zip(overrides, alternatives, strict=True))):
        label = "-".join(_label(word) for word, swept in zip(words, alternatives, strict=True) if swept)
        config, idle = _load(words, folders, name, subfolder="" if is_template else label)
        idle_by_run.append(idle)
        if label and config.checkpoint.dir:
            config = replace(config, checkpoint=replace(config.checkpoint, dir=f"{config.checkpoint.dir}/{label}"))
        configs.append(config)
    _require_each_used(idle_by_run)
    ((folder, runs),) = Counter(config.run.dir for config in configs).most_common(1)
    require(
        runs == 1, f"{runs} runs of the sweep would share run.dir={folder}. Give a plain folder, or distinct values."
    )
    return configs


def _label(word: str) -> str:
    """`residual=block` gives block, and `run.seed=1` seed1."""
    key, _, value = word.lstrip("+").partition("=")
    return re.sub(r"[^\w.+-]+", "_", value if key in GROUPS else key.rpartition(".")[2] + concealed(value)).strip("_")
