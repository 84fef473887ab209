"""Turns plain nested dictionaries into dataclasses, with errors that name the whole key.

OmegaConf's structured configs cannot do this. They have no choices or ranges, refuse 1e4 as a whole number, take NaN
for a number, and turn a path that YAML has read as 7 or false back into text.
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config import targets

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    """The values that a numeric key may take."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)

    def __str__(self) -> str:
        lower = f"{'above' if self.open_low else 'at least'} {self.low}"
        upper = f" and {'below' if self.open_high else 'at most'} {self.high}"
        return lower + (upper if self.high < math.inf else "")


class FrozenDict(dict[str, Any]):
    """A section whose keys the user chooses."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, default=repr, sort_keys=True))


Target = Annotated[dict[str, Any], targets.KEY]  # a user's class, and the keys that it is built with
Count = Annotated[int, Range(1)]
Width = Annotated[int, Range(1, 2**20)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
BelowOne = Annotated[float, Range(0, 1, open_high=True)]


def build(schema: type[T], values: Mapping[str, Any]) -> T:
    known = key_types(schema)
    for key, value in flatten(values).items():
        check_key(key, known, value)
    return _convert(schema, values, "")


def check_key(key: str, known: Mapping[str, Any], value: object) -> None:
    """Accepts a key, or the name of a section. A value of the wrong kind is caught when it is converted."""
    if not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in known):
        raise unknown_key(key, value, known)


def unknown_key(key: str, value: object, known: Iterable[str]) -> InputError:
    if re.search(r"api.?key|secret|password|wandb.*(key|token)", key, re.IGNORECASE):  # errors end up in logs
        return InputError(f"Unknown key {key}. Credentials do not go into the configuration: use `wandb login`.")
    return InputError(f"Unknown key {key}={value}. {_suggestion(key, known)}")


def _suggestion(key: str, known: Iterable[str]) -> str:
    """A shared section makes no two keys alike, so their last names must be near too."""
    known = list(known)
    section, _, last = key.rpartition(".")
    endings = difflib.get_close_matches(last, {name.rpartition(".")[2] for name in known}, n=1, cutoff=0.75)
    alike = [name for name in known if name.rpartition(".")[2] in endings]
    if nearest := difflib.get_close_matches(key, alike, n=1, cutoff=0):
        return f"Did you mean {nearest[0]}?"
    within = dict.fromkeys(
        name[len(section) + 1 :].partition(".")[0] for name in known if name.startswith(f"{section}.")
    )
    return f"{section} takes: {', '.join(within)}." if within else "`attnres train --cfg job` lists all keys."


@cache
def _hints(schema: Any) -> dict[str, Any]:
    """A recipe builds a configuration for each of its stages."""
    return get_type_hints(schema)


def key_types(schema: Any, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, kind in _hints(schema).items():
        types |= key_types(kind, f"{prefix}{name}.") if is_dataclass(kind) else {prefix + name: kind}
    return types


def defaults(schema: Any) -> dict[str, Any]:
    """The nested default values. Keys without one are left out."""
    hints = get_type_hints(schema)
    return {
        field.name: defaults(hints[field.name]) if is_dataclass(hints[field.name]) else field.default
        for field in fields(schema)
        if is_dataclass(hints[field.name]) or field.default is not MISSING
    }


def as_plain(config: Any) -> dict[str, Any]:
    """As JSON and YAML would return it."""
    return json.loads(json.dumps(asdict(config)))


def patched(
    values: Mapping[str, Any], changes: Mapping[str, Any], known: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Nested values with some keys replaced. Those `known` are replaced whole, even where they hold names."""
    result = dict(values)
    for name, change in changes.items():
        is_section = (
            prefix + name not in known and isinstance(change, Mapping) and isinstance(values.get(name), Mapping)
        )
        result[name] = patched(values[name], change, known, f"{prefix}{name}.") if is_section else change
    return result


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Union, UnionType):
        kinds = [each for each in arguments if each is not NoneType]
        inner = next((each for each in kinds if (get_origin(each) is dict) == isinstance(value, Mapping)), kinds[0])
        return None if value is None else _convert(inner, value, key)
    require(value is not None, f"{key} has no value. It cannot be empty or null: give it one, or leave it out.")
    if is_dataclass(kind):
        return _convert_section(kind, value, key)
    if kind == Target:
        has_name = isinstance(value, Mapping) and isinstance(value.get(targets.KEY), str)
        require(has_name, f"{key} needs the key {targets.KEY}, with the name of your class: my_module.MyClass.")
        return _convert(arguments[0], value, key)
    if origin is dict:
        require(isinstance(value, Mapping), f"{key}={value} must be a section, with a key for each entry.")
        for name in value:
            require(re.fullmatch(r"[\w-]+", str(name)), f"{key} has the key {name!r}. Use letters, digits, _ and -.")
        if arguments[1] is Any:
            return FrozenDict(json.loads(json.dumps(value)))
        entries = {str(name): item for name, item in value.items() if item is not None}  # null takes one out
        return FrozenDict({name: _convert(arguments[1], item, f"{key}.{name}") for name, item in entries.items()})
    if origin is Annotated:
        number = _convert(arguments[0], value, key)
        require(number in arguments[1], f"{key}={value} must be {arguments[1]}.")
        return number
    if origin is Literal:
        require(value in arguments, f"{key}={value} must be one of: {', '.join(arguments)}.")
        return value
    if origin is tuple:
        require(
            not isinstance(value, Mapping) or is_dataclass(arguments[0]),
            f"{key}={value} must be a list, written in [square brackets].",
        )
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(arguments[0], item, f"{key}[{i}]") for i, item in enumerate(items))
    return _convert_scalar(kind, value, key)


def _convert_section(schema: Any, values: Any, key: str) -> Any:
    hints = get_type_hints(schema, include_extras=True)
    prefix = f"{key}." if key else ""
    require(
        isinstance(values, Mapping),
        f"{key}={values} must be a section, with keys such as {prefix}{fields(schema)[0].name}.",
    )
    for name in values:
        advice = "In YAML, nest it instead of writing a dot." if "." in str(name) else f"It takes: {', '.join(hints)}."
        require(name in hints, f"Unknown key {prefix}{name}. {advice}")
    converted = {}
    for field in fields(schema):
        kind = hints[field.name]
        name = prefix + field.name
        if field.name in values or is_dataclass(kind):
            converted[field.name] = _convert(kind, values.get(field.name, {}), name)
        else:
            require(field.default is not MISSING, f"{name} has no default. Set it, in YAML or as {name}=VALUE.")
    return schema(**converted)


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    if kind is bool:
        require(isinstance(value, bool), f"{key}={value} must be true or false.")
        return value
    if kind is str:
        require(isinstance(value, str) and value, f"{key}={value} must be text. In YAML, put it in quotes.")
        return value
    # A quoted number is text, and so is any from `${oc.env:NAME}`.
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,30}(\.\d*)?([eE][-+]?\d+)?", value):
        value = int(value) if value.isdigit() else float(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
    shown = repr(value) if isinstance(value, str) else value
    if kind is int:
        require(is_number and value == int(value), f"{key}={shown} must be a whole number, such as 8 or 1e4.")
    require(is_number, f"{key}={shown} must be a finite number, such as 0.5 or 1e-4.")
    return kind(value)
