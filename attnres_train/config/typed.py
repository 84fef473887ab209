"""The types of the configuration's keys, and the nested values from which pydantic builds its dataclasses."""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache, partial
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

from pydantic import BeforeValidator, ConfigDict, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import (
    CoreSchema,
    ErrorDetails,
    PydanticCustomError,
    PydanticKnownError,
    SchemaValidator,
    core_schema,
)

from attnres_parallel.runtime.errors import InputError
from attnres_train.config import targets

T = TypeVar("T")

# What a value must be, by the type of pydantic's error.
_RULES = {
    "bool_type": "true or false",
    "int_type": "a whole number, such as 8 or 1e4",
    "float_type": "a finite number, such as 0.5 or 1e-4",
    "string_type": "text. In YAML, put it in quotes",
    "string_unicode": "valid Unicode",
    "tuple_type": "a list, written in [square brackets]",
    "dict_type": "a section, with a key for each entry",
}


@dataclass(frozen=True)
class Range:
    """The values that a numeric key may take."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __get_pydantic_core_schema__(self, kind: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._checked, handler(kind))

    def _checked(self, value: float) -> float:
        is_above = value > self.low if self.open_low else value >= self.low
        if is_above and (value < self.high if self.open_high else value <= self.high):
            return value
        raise PydanticCustomError("range", str(self))

    def __str__(self) -> str:
        lower = f"{'above' if self.open_low else 'at least'} {self.low}"
        upper = f" and {'below' if self.open_high else 'at most'} {self.high}"
        return lower + (upper if self.high < math.inf else "")


class FrozenDict(dict[str, Any]):
    """A section whose keys the user chooses."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, default=repr, sort_keys=True))


def _naming_a_class(section: Any) -> Any:
    if not (isinstance(section, Mapping) and isinstance(section.get(targets.KEY), str)):
        raise PydanticCustomError(
            "keys", f"needs the key {targets.KEY}, with the name of your class: my_module.MyClass"
        )
    return section


Target = Annotated[dict[str, Any], BeforeValidator(_naming_a_class)]  # a user's class, and its arguments
Count = Annotated[int, Range(1)]
Width = Annotated[int, Range(1, 2**20)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
BelowOne = Annotated[float, Range(0, 1, open_high=True)]


def build(schema: type[T], values: Mapping[str, Any]) -> T:
    """Checks nested values against a dataclass, and returns the instance that they describe."""
    known = key_types(schema)
    for key, value in flatten(values).items():
        check_key(key, known, value)
    try:
        return _validator(cast(Any, schema)).validate_python(patched(defaults(schema), values, known))
    except ValidationError as failure:
        # A misspelt key also leaves one missing, and a union's deepest error is from the form that was meant.
        error = max(failure.errors(), key=lambda error: ("key" in error["type"], len(error["loc"])))
        raise InputError(_message(schema, error)) from None


def check_key(key: str, known: Mapping[str, Any], value: object) -> None:
    """Accepts a key, or the name of a section. A value of the wrong kind is caught when it is converted."""
    if key not in known and not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in known):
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


_hints: Any = cache(get_type_hints)  # a recipe builds a configuration for each of its stages


def key_types(schema: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the type of each dotted key."""
    types: dict[str, Any] = {}
    for name, kind in _hints(schema).items():
        types |= key_types(kind, f"{prefix}{name}.") if is_dataclass(kind) else {prefix + name: kind}
    return types


def defaults(schema: Any) -> dict[str, Any]:
    """Returns the nested default values, without the keys that have none."""
    hints = _hints(schema)
    return {
        field.name: defaults(hints[field.name]) if is_dataclass(hints[field.name]) else field.default
        for field in fields(schema)
        if is_dataclass(hints[field.name]) or field.default is not MISSING
    }


def as_plain(config: Any) -> dict[str, Any]:
    """Returns a dataclass's values as JSON or YAML would give them back."""
    return json.loads(json.dumps(asdict(config)))


def patched(
    values: Mapping[str, Any], changes: Mapping[str, Any], known: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Returns nested values with some keys replaced. Those `known` are replaced whole, even where they hold names."""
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


@cache
def _validator(schema: Any) -> SchemaValidator:
    # pydantic takes no settings for a bare dataclass.
    adapter: TypeAdapter[Any] = TypeAdapter(schema | None, config=ConfigDict(extra="forbid"))
    return SchemaValidator(_as_users_write(adapter.core_schema))


def _as_users_write(node: Any) -> Any:
    """Adapts pydantic's schema to YAML. Its lax mode takes true for 1, and its strict mode refuses 1e4 and lists."""
    if isinstance(node, list):
        return [_as_users_write(item) for item in node]
    if type(node) is not dict:
        return node
    node = {name: _as_users_write(value) for name, value in node.items()}
    before, after = core_schema.no_info_before_validator_function, core_schema.no_info_after_validator_function
    match node.get("type"):
        case "bool" | "int" | "float" | "str":
            return before(partial(_scalar, node["type"]), node | {"strict": True})
        case "tuple":
            return before(partial(_listed, node["items_schema"][0]["type"] == "dataclass"), node)
        case "dict":
            return after(FrozenDict, before(partial(_entries, node["values_schema"]["type"] == "any"), node))
        case "union":  # without labels, which would show in the key
            return node | {"choices": [(choice, "") for choice in node["choices"]]}
    return node


def _scalar(kind: str, value: Any) -> Any:
    """A quoted number is text, and so is any from `${oc.env:NAME}`."""
    if kind == "str" and value == "":
        raise PydanticKnownError("string_type")
    if kind not in ("int", "float"):
        return value
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,30}(\.\d*)?([eE][-+]?\d+)?", value):
        value = int(value) if value.isdigit() else float(value)
    if isinstance(value, int | float) and not abs(value) < 1e300:
        raise PydanticKnownError("int_type" if kind == "int" else "float_type")
    return int(value) if kind == "int" and isinstance(value, float) and value.is_integer() else value


def _listed(holds_sections: bool, value: Any) -> Any:
    """A single item stands for a list of one."""
    is_item = holds_sections if isinstance(value, Mapping) else not isinstance(value, list | tuple | None)
    return [value] if is_item else value


def _entries(holds_anything: bool, value: Any) -> Any:
    """The user names the entries, and null takes one out."""
    if not isinstance(value, Mapping):
        return value
    for name in value:
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise PydanticCustomError("keys", f"has the key {name!r}. Use letters, digits, _ and -")
    if holds_anything:
        return json.loads(json.dumps(value))
    return {str(name): item for name, item in value.items() if item is not None}


def _message(schema: Any, error: ErrorDetails) -> str:
    path, value = [part for part in error["loc"] if part != ""], error["input"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    match error["type"]:
        case "unexpected_keyword_argument" | "invalid_key":
            if "." in str(path[-1]):
                return f"Unknown key {key}. In YAML, nest it instead of writing a dot."
            return f"Unknown key {key}. It takes: {', '.join(_keys_at(schema, path[:-1]))}."
        case "missing":
            return f"{key} has no default. Set it, in YAML or as {key}=VALUE."
        case "keys":
            return f"{key} {error['msg']}."
        case _ if value is None:
            return f"{key} has no value. It cannot be empty or null: give it one, or leave it out."
        case "dataclass_type":
            return f"{key}={value} must be a section, with keys such as {key}.{_keys_at(schema, path)[0]}."
        case "literal_error":
            choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
            return f"{key}={value} must be one of: {', '.join(choices)}."
        case "value_error" | "assertion_error":  # from a user's class, which a section's own checks build
            raise error["ctx"]["error"]
    shown = repr(value) if error["type"] in ("int_type", "float_type") else value
    return f"{key}={shown} must be {_RULES.get(error['type'], error['msg'])}."


def _keys_at(schema: Any, path: Iterable[Any]) -> list[str]:
    """Returns the keys of the section at `path`, which may lead through a list or through named entries."""
    for part in path:
        schema = _hints(schema)[part] if is_dataclass(schema) else next(filter(is_dataclass, get_args(schema)))
    return list(_hints(schema))
