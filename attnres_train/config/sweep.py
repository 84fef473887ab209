"""Hydra's `--multirun`: one configuration for each combination of the swept values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from attnres_parallel.errors import require
from attnres_train.config.compose import load_config
from attnres_train.config.overrides import GROUPS
from attnres_train.config.schema import Config


def load_sweep(overrides: Sequence[str], folders: Sequence[str], name: str | None) -> list[Config]:
    """The last swept key varies fastest. Each run gets a folder in `run.dir`, unless that is a template."""
    alternatives = [_alternatives(word) for word in overrides]
    is_template = any(re.match(r"\+*run\.dir=.*\$\{", word) for word in overrides)
    configs = []
    for words in product(*(swept or [word] for word, swept in zip(overrides, alternatives, strict=True))):
        config = load_config(words, folders, name)
        label = "-".join(_label(word) for word, swept in zip(words, alternatives, strict=True) if swept)
        if label and not is_template:
            config = replace(config, run=replace(config.run, dir=f"{config.run.dir}/{label}"))
        configs.append(config)
    ((folder, runs),) = Counter(config.run.dir for config in configs).most_common(1)
    require(
        runs == 1, f"{runs} runs of the sweep would share run.dir={folder}. Give a plain folder, or distinct values."
    )
    return configs


def _alternatives(word: str) -> list[str]:
    """Empty for a word that is no sweep."""
    key, _, text = word.partition("=")
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:  # a path, perhaps; `load_config` will judge it
        return []
    if not override.is_sweep_override():
        return []
    is_list = override.is_choice_sweep() or override.is_range_sweep()
    values = list(override.sweep_string_iterator()) if is_list else []
    require(values, f"{word} gives no list of values. Write a,b,c or range(3).")
    return [f"{key}={value}" for value in values]


def _label(word: str) -> str:
    """`residual=block` gives block, and `run.seed=1` seed1."""
    key, _, value = word.lstrip("+").partition("=")
    return re.sub(r"[^\w.+-]+", "_", value if key in GROUPS else key.rpartition(".")[2] + value).strip("_")
