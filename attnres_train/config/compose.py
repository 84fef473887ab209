"""From Hydra's flags and overrides to a `Config`.

Later wins: the dataclasses' defaults, the chosen groups, the experiment, the user's file, the command line.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.errors import InputError, require
from attnres_train.config.overrides import GROUPS, parse_overrides
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, build, defaults

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BASE = "attnres"


def load_config(overrides: Sequence[str] = (), folders: Sequence[str] = (), name: str | None = None) -> Config:
    """`folders` are searched for groups ahead of the shipped ones, and `name` is the user's own file."""
    for folder in folders:
        require(Path(folder).is_dir(), f"The config folder {folder} does not exist. Correct --config-dir or -cp.")
    search = [*(Path(folder).resolve() for folder in folders), SHIPPED]
    own_file = _find(name, search) if name else None
    if own_file and own_file.parent not in search:
        search.insert(0, own_file.parent)
    groups = {entry.name for folder in search for entry in folder.iterdir() if entry.is_dir()}
    choices, values = parse_overrides(overrides, groups)
    try:
        tree = _compose(search, _read(own_file) if own_file else {}, choices)
        for key, value in values:
            OmegaConf.update(tree, key, value, force_add=True)
        plain = cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        options = ", ".join(error.options or []) or "none"
        wanted = f"{group}={choice} does not exist (there are: {options})" if group else f"{choice} is no config"
        raise InputError(f"{wanted}. Correct the name, or add its folder with --config-dir.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot compose the configuration from {', '.join(map(str, search))}: {error}") from None
    require(
        "experiment" not in plain,
        "An experiment is chosen with experiment=NAME or in a `defaults` list, and the first line of its file "
        "must be `# @package _global_`.",
    )
    return build(Config, plain)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(as_plain(config))


def _compose(search: list[Path], own: dict[str, Any], choices: dict[str, str]) -> DictConfig:
    store = ConfigStore.instance()
    store.store("attnres_defaults", defaults(Config))
    primary = own | {
        "defaults": _on_top_of_base(own.get("defaults") or []),
        "hydra": {"searchpath": [f"file://{folder}" for folder in search[1:]]},
    }
    store.store("attnres_primary", primary)
    listed = {
        *GROUPS,
        *(group for entry in primary["defaults"] if isinstance(entry, dict) for group in entry),
    }
    picks = [f"{'' if group in listed else '+'}{group}={choice}" for group, choice in choices.items()]
    with hydra.initialize_config_dir(str(search[0]), version_base="1.3"):
        tree = hydra.compose("attnres_primary", picks)
        # A saved config spells out `residual.name`, which would silently undo `residual=prenorm`.
        for group in {"residual", "optim"} & choices.keys():
            store.store("attnres_choice", {"defaults": [{group: choices[group]}, "_self_"], "hydra": primary["hydra"]})
            if chosen := hydra.compose("attnres_choice")[group].get("name"):
                tree[group].name = chosen
    return tree


def _on_top_of_base(entries: Any) -> list[Any]:
    """A user's defaults list, changed to start from ours: so a file need hold only what it changes."""
    require(isinstance(entries, list), f"defaults={entries} must be a list, such as [model: tiny, _self_].")
    added, overriding = [_BASE], []
    for entry in entries:
        group = str(next(iter(entry), "")).removeprefix("override ").lstrip("/") if isinstance(entry, dict) else ""
        if group in GROUPS:
            overriding.append({f"override /{group}": next(iter(entry.values()))})
        elif entry != _BASE:
            added.append(entry)
    return [*added, *([] if "_self_" in added else ["_self_"]), *overriding]


def _find(name: str, search: list[Path]) -> Path:
    folders = [*search[:-1], Path.cwd()]
    for path in (folder / (name + ending) for folder in folders for ending in (".yaml", ".yml", "")):
        if path.is_file():
            return path.resolve()
    raise InputError(
        f"--config-name {name}: no such file in {', '.join(map(str, folders))}. Give its folder with --config-dir."
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        # As bytes, so that the YAML parser sees a byte-order mark and picks the encoding.
        content = OmegaConf.to_container(OmegaConf.load(io.BytesIO(path.read_bytes())))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        detail = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise InputError(f"Cannot read {path}: {detail}") from None
    require(isinstance(content, dict), f"{path} must hold keys and values, not a list.")
    return cast(dict[str, Any], content)
