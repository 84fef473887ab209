"""Reads `key=value` words, in Hydra's grammar.

Hydra would apply them itself, but for an unknown key it advises `+key`, which accepts the typo.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import check_key, unknown_key

GROUPS = ("model", "residual", "optim", "parallel", "data", "experiment")
TARGETED = ("residual", "optim")  # the sections that may name a user's class
MOST_RUNS = 1000  # of one sweep
_LIST_ITEM = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^,\s][^,]*""")


def parse_overrides(
    words: Sequence[str], groups: Collection[str], known: Mapping[str, Any]
) -> tuple[dict[str, str], list[tuple[str, Any]]]:
    """Returns the choice for each group named, and the value for each key, in order. `known` has the keys' types."""
    choices = {}
    values = []
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        require(equals, f"{word} is not of the form key=value. In a list, leave no space after the commas.")
        is_section = any(f"{name}.".startswith(f"{key}.") for name in known)
        if key in groups and not text.startswith("{") and (not is_section or key in GROUPS):
            choices[key] = text
            continue
        if "." not in key and not is_section:
            raise unknown_key(key, text, [*known, *GROUPS])
        if key.partition(".")[0] not in TARGETED:  # those are checked once it is known whether they name a class
            check_key(key, known, text)
        is_named_text = known.get(key.rpartition(".")[0]) == dict[str, str]
        values.append((key, _value(key, text, str if is_named_text else known.get(key))))
    return choices, values


def swept_words(word: str) -> list[str]:
    """The words that `run.seed=0,1` stands for under `--multirun`. Empty for a word that is no sweep."""
    key, _, text = word.partition("=")
    override = _parse(text)
    if not override or not override.is_sweep_override():
        return []
    is_listed = override.is_choice_sweep() or override.is_range_sweep()
    values = list(islice(override.sweep_string_iterator(), MOST_RUNS + 1)) if is_listed else []
    require(values, f"{word} gives no list of values. Write a,b,c or range(3).")
    return [f"{key}={value}" for value in values]


def _value(key: str, text: str, kind: Any) -> Any:
    # Unquoted text is taken as typed. Hydra's grammar refuses many file names, and reads 007 as a number.
    if kind in (str, str | None) and not text.startswith(("'", '"')) and text != "null":
        return text
    if kind == tuple[str, ...]:
        items = _LIST_ITEM.findall(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]
        return [_value(key, item.strip(), str) for item in items]
    if not (override := _parse(text)):
        raise InputError(f"Cannot read the value in {key}={text}. Check its brackets and quotes.")
    advice = "Give one, put a list in brackets, or sweep with `train --multirun`."
    require(not override.is_sweep_override(), f"{key}={text} gives several values. {advice}")
    return override.value()


@cache  # the runs of a sweep repeat most words, and Hydra takes milliseconds for each
def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError):
        return None
