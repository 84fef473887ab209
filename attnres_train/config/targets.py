"""Users' own classes, which a configuration names with `_target_`.

Importing runs code, and a run's files may come from anyone. So a module is imported only once the user has named it:
in the configuration that they give a command, or with `--import`.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.secrets import revealed

KEY = "_target_"
CUSTOM = "custom"  # the `name` of a section that has a `_target_`
_allowed: set[str] = set()
_folders: list[str] = []  # in which `allow` has let Python look


def allow(modules: Iterable[str], folders: Iterable[Path] = ()) -> None:
    """They may be installed, or lie in one of `folders` or in the current one."""
    for module in modules:
        _allowed.add(module)
        _folders.extend(name for name in map(str, [*folders, Path.cwd()]) if name not in _folders)
        sys.path += [name for name in _folders if name not in sys.path]


def folders_of(values: Mapping[str, Any]) -> list[str]:
    """Those in which the modules of a nested configuration were found, unless they are installed."""
    packages = {module.partition(".")[0] for module in modules_in(values)}
    return [folder for folder in _folders if any(PathFinder.find_spec(name, [folder]) for name in packages)]


def modules_in(values: Mapping[str, Any]) -> set[str]:
    """Those that a nested configuration names."""
    modules = {values[KEY].rpartition(".")[0]} if isinstance(values.get(KEY), str) else set()
    return modules.union(*(modules_in(value) for value in values.values() if isinstance(value, Mapping)))


def split(section: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class's name, and the keys beside it, with their secrets."""
    return section[KEY], revealed({name: value for name, value in section.items() if name != KEY})


def target_class(key: str, target: str, base: type, arguments: Mapping[str, Any], given: int = 0) -> Any:
    """The subclass of `base` that section `key` names. It must take `given` values of ours, and then `arguments`."""
    named = f"{key}.{KEY}={target}"
    require(re.fullmatch(r"\w+(\.\w+)+", target), f"{named} must name a module and a class, as in my_module.MyClass.")
    module, _, name = target.rpartition(".")
    require(
        module in _allowed,
        f"This run has {named}, which is not imported unless you ask. If you trust that code, add --import {module}.",
    )
    try:
        found = getattr(import_module(module), name, None)
    except ImportError as error:
        way_out = "Install it, or put it in the current folder or beside your YAML file, on every node."
        raise InputError(f"{named} cannot be imported: {error}. {way_out}") from None
    require(found is not None, f"{named}, but {module} has no {name}. Correct the name.")
    require(isinstance(found, type) and issubclass(found, base), f"{named} must be a subclass of {base.__name__}.")
    lacking = ", ".join(sorted(getattr(found, "__abstractmethods__", ())))
    require(not lacking, f"{named} lacks the methods {lacking}. Add them.")
    try:
        inspect.signature(found).bind(*[None] * given, **arguments)  # type: ignore[arg-type]
    except TypeError as error:
        raise InputError(f"{named} does not fit the keys of {key}: {error}. Correct them.") from None
    return found
