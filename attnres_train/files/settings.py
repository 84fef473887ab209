"""A JSON file of settings, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import unreadable


class Settings:
    """Values by dotted key. Where a method takes several keys, the first that is set counts."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = values

    def number(self, *keys: str, kind: type = int, least: int = 1, default: float | None = None) -> Any:
        key = next((key for key in keys if self.values.get(key) is not None), None)
        if key is None:
            require(default is not None, f"{self.path} lacks {' or '.join(keys)}. Add it, or copy the file again.")
            return default
        value = self.values[key]
        is_valid = type(value) in (int, kind) and (value >= least if kind is int else 0 < value < math.inf)
        rule = f"a whole number of at least {least}" if kind is int else "a number above 0"
        require(is_valid, f"{self.path} has {key}={json.dumps(value)}, which must be {rule}. Correct it.")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        require(isinstance(value, bool), f"{self.path} has {key}={json.dumps(value)}. Set it to true or false.")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        require(isinstance(value, list), f"{self.path} has {key}={json.dumps(value)}. Make it a list.")
        return list(value)

    def section(self, key: str) -> dict[str, Any]:
        require(
            not self.values.get(key), f"{self.path} has {key}={json.dumps(self.values.get(key))}. Make it an object."
        )
        return {name[len(key) + 1 :]: value for name, value in self.values.items() if name.startswith(f"{key}.")}

    def require_one_of(self, allowed: Mapping[str, list[Any]]) -> None:
        """For features that we lack. Each key, or section, has the values that turn it off."""
        for key, values in allowed.items():
            for found in (name for name in self.values if f"{name}.".startswith(f"{key}.")):
                self.require_supported(found, self.values[found] in values, json.dumps(values[0]))

    def require_equal(self, value: int, other_key: str, *keys: str) -> None:
        key = next((key for key in keys if key in self.values), keys[0])
        self.require_supported(key, self.number(*keys) == value, f"{value}, as in {other_key}")

    def require_supported(self, key: str, holds: bool, ours: str) -> None:
        if not holds:
            raise InputError(
                f"{self.path} has {key}={json.dumps(self.values[key])}, which attnres-train cannot train: "
                f"it needs {ours}. Start from another model."
            )


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, IsADirectoryError) as error:
        raise InputError(f"{path} is no valid JSON ({error}). Correct it, or copy it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no JSON object. Correct it, or copy it again.")
    return content
