"""A JSON file of settings, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require


class Settings:
    """Values by dotted key. Where a method takes several keys, the first that is set counts."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = values

    def number(self, *keys: str, kind: type = int, least: int = 1, default: int | None = None) -> Any:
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

    def require_equal(self, value: int, other_key: str, *keys: str) -> None:
        key = next((key for key in keys if key in self.values), keys[0])
        self.require_supported(key, self.number(*keys) == value, f"{value}, as in {other_key}")

    def require_supported(self, key: str, holds: bool, ours: str) -> None:
        if not holds:
            raise InputError(
                f"{self.path} has {key}={json.dumps(self.values[key])}, which attnres-train cannot train: "
                f"it needs {ours}. Start from another model."
            )
