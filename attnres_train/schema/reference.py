"""Prints docs/keys.md, from the dataclasses and the docstring under each of their fields. `make docs` writes it."""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from attnres_train.config.typed import Range, Target
from attnres_train.schema.config import Config

_HEAD = """# Every key

<!-- Written by `make docs`, from the configuration's dataclasses. -->

[Configuration](configuration.md) says how to set them, and [resuming](launching.md#what-may-change) which may change
when a run resumes. A group such as `model=tiny` overrides these defaults, and must set the keys that have none.
Brackets stand for a list.
"""
_NAMES = {bool: "true or false", int: "whole number", float: "number", str: "text", NoneType: "null"}


def reference() -> str:
    lines = [_HEAD]
    for section, schema in get_type_hints(Config).items():
        lines += [f"## {section}\n", "| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
        lines += [*(_rows(schema, section) if is_dataclass(schema) else _rows(Config, "", section)), ""]
    return "\n".join(lines[:-1])


def _rows(schema: Any, prefix: str, only: str | None = None) -> Iterator[str]:
    hints = get_type_hints(schema, include_extras=True)
    for field in (field for field in fields(schema) if only in (None, field.name)):
        key = f"{prefix}.{field.name}".lstrip(".")
        kind = hints[field.name]
        if is_dataclass(section := get_type_hints(schema)[field.name]):
            yield from _rows(section, key)
            continue
        meanings = _docstrings(next(base for base in schema.__mro__ if field.name in inspect.get_annotations(base)))
        if field.name not in meanings:
            raise ValueError(f"{key} has no docstring under its field")
        default = "" if field.default is MISSING else json.dumps(field.default).replace('"', "")
        yield f"| `{key}` | {default} | {_describe(kind)} | {meanings[field.name]} |"


@cache
def _docstrings(schema: Any) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(schema)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _describe(kind: Any) -> str:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if kind == Target:
        return "`_target_` and its keys"
    if origin is dict:
        return "any keys" if arguments[1] is Any else f"names, each with {_describe(arguments[1])}"
    if origin is Annotated:
        return ", ".join([_describe(arguments[0]), *(str(bounds) for bounds in arguments if isinstance(bounds, Range))])
    if origin in (Union, UnionType):
        return "; or ".join(map(_describe, arguments))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"[{_describe(arguments[0])}]"
    return "section" if is_dataclass(kind) else _NAMES[kind]


if __name__ == "__main__":
    print(reference())
