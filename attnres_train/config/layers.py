"""The one rule by which a later layer of a configuration wins. A layer is a file, or one word of the command line.

A section takes the layer's keys one by one, and a key takes the layer's value whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any, get_args

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config import targets
from attnres_train.config.typed import key_types

STARTS = ("first_step", "after_tokens")  # of a stage


@dataclass(frozen=True)
class Layering:
    """Applies layers to nested values. Of each group of `alternatives`, the last that has a value counts."""

    schema: type
    alternatives: Sequence[Sequence[str]] = ()

    @cached_property
    def known(self) -> dict[str, Any]:
        return key_types(self.schema)

    def apply(self, values: Mapping[str, Any], layer: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        result = dict(values)
        for name in layer:
            result |= dict.fromkeys(self._overridden(f"{prefix}{name}", layer[name], values) - layer.keys())
        for name, value in layer.items():
            key, old = f"{prefix}{name}", values.get(name)
            is_merged = isinstance(value, Mapping) and isinstance(old, Mapping) and self._is_merged(key, value, old)
            result[name] = self.apply(old, value, f"{key}.") if is_merged else value  # type: ignore[arg-type]
        return result

    def assign(self, values: Any, path: Sequence[str], value: Any, prefix: str = "") -> Any:
        """For `a.b.c=value`, which leaves the rest of `a` and `a.b` as it is."""
        name, *rest = path
        if isinstance(values, list):
            if not (name.isdigit() and int(name) < len(values)):
                raise InputError(f"{prefix[:-1]} is a list of {len(values)}, with no entry {name}. Give it whole.")
            items = self.assign({str(number): item for number, item in enumerate(values)}, path, value, prefix)
            return list(items.values())
        values = values if isinstance(values, Mapping) else {}
        if not rest:
            return self.apply(values, {name: value}, prefix)
        return {**values, name: self.assign(values.get(name), rest, value, f"{prefix}{name}.")}

    def require_one_alternative(self, layer: Mapping[str, Any], file: str, prefix: str = "") -> None:
        given = {self.plain(f"{prefix}{name}"): f"{prefix}{name}" for name in layer if layer[name] is not None}
        for group in self.alternatives:
            both = [given[key] for key in group if key in given]
            require(len(both) < 2, f"{file} sets {' and '.join(both)}, which say one thing in two ways. Keep one.")
        for name, value in layer.items():
            if isinstance(value, Mapping):
                self.require_one_alternative(value, file, f"{prefix}{name}.")

    def is_argument(self, key: str) -> bool:
        """Whether the key is for a user's class, or unknown, and so none of ours."""
        plain = self.plain(key)
        kinds = [kind for name, kind in self.known.items() if f"{plain}.".startswith(f"{name}.")]
        return not key.endswith(targets.KEY) and all(_holds_arguments(kind) for kind in kinds)

    def plain(self, key: str) -> str:
        """A stage, and an entry of the history, hold ordinary keys."""
        parts = key.split(".")
        if parts[0] == "stages" and len(parts) > 3:
            return ".".join(parts[2:])
        return ".".join(parts[4:]) if parts[:2] == ["history", "earlier"] and len(parts) > 4 else key

    def _overridden(self, key: str, value: Any, section: Mapping[str, Any]) -> set[str]:
        """The keys of the same section that would otherwise count in the place of this one."""
        if value is None:
            return set()
        plain, name = self.plain(key), key.rpartition(".")[2]
        rivals = [rival for group in self.alternatives if plain in group for rival in group[group.index(plain) + 1 :]]
        if key.startswith("stages.") and name in STARTS:
            rivals += STARTS
        if key in ("optim.name", "residual.name") and value != targets.CUSTOM:
            rivals.append(targets.KEY)
        return {rival.rpartition(".")[2] for rival in rivals} & section.keys() - {name}

    def _is_merged(self, key: str, value: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
        kind = self.known.get(self.plain(key))
        return kind is None or any(_amends(kind, entry, name in old) for name, entry in value.items())


def _holds_arguments(kind: Any) -> bool:
    return kind in (dict[str, Any], dict[str, dict[str, Any]])


def _amends(kind: Any, entry: Any, is_inherited: bool) -> bool:
    """Whether a named entry cannot stand alone, so that it is meant for the inherited entries."""
    if entry is None:
        return kind != dict[str, Any]
    if not (is_inherited and isinstance(entry, Mapping)) or kind == dict[str, Any]:
        return False
    if any(map(is_dataclass, get_args(kind))):
        return entry.keys() <= {*STARTS} or entry.keys().isdisjoint(STARTS)
    return targets.KEY not in entry
