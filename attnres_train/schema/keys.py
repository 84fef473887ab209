"""Looks up the traits of a dotted key, from the annotations on the configuration's fields."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_type_hints

from attnres_train.config.traits import Affects, History, MayChange, OfKeys
from attnres_train.schema.config import Config


def is_non_semantic(key: str) -> bool:
    return Affects.NOTHING in traits_of(key)


def may_change(key: str, occasion: MayChange) -> bool:
    return any(isinstance(trait, MayChange) and occasion in trait for trait in traits_of(key))


@cache
def traits_of(key: str) -> frozenset[object]:
    """Returns one trait of each class. A name inside a key, or one that is unknown, has those of what holds it."""
    traits = [Affects.TRAINING, MayChange.ON_RESUME, History.CHECKED, *_annotations(Config, key.split("."))]
    return frozenset({type(trait): trait for trait in traits}.values())


def _annotations(schema: Any, path: list[str]) -> Iterator[object]:
    """Yields the annotations along a key's path, the outermost first."""
    name, *rest = path
    kind = get_type_hints(schema, include_extras=True).get(name)
    for annotation in getattr(kind, "__metadata__", ()):
        if not isinstance(annotation, OfKeys):
            yield annotation
        elif rest and rest[0] in annotation.names:
            yield annotation.trait
    section = getattr(kind, "__origin__", kind)
    if rest and is_dataclass(section):
        yield from _annotations(section, rest)


def in_effect(key: str, value: object) -> object:
    """Returns the value by which runs are compared. A run sets `data.separate_documents` wherever it needs that."""
    return bool(value) if key == "data.separate_documents" else value
