"""From Hydra's flags and overrides to a `Config`.

Later wins: the dataclasses' defaults, the groups, the experiment, the user's file, the command line's keys.
"""

from collections.abc import Sequence
from dataclasses import replace
from os.path import expanduser
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.errors import InputError, require
from attnres_train.config.files import find_file, read_file, without_byte_order_marks
from attnres_train.config.overrides import GROUPS, parse_overrides
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, build, defaults, flatten, key_types

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BASE = "_attnres_base"


def load_config(overrides: Sequence[str] = (), folders: Sequence[str] = (), name: str | None = None) -> Config:
    """`folders` are searched for groups ahead of the shipped ones, and `name` is the user's own file."""
    for folder in folders:
        require(Path(folder).is_dir(), f"The config folder {folder} does not exist. Correct --config-dir or -cp.")
    search = [*(Path(folder).resolve() for folder in folders), SHIPPED]
    own_file = find_file(name, search) if name else None
    if own_file and own_file.parent not in search:
        search.insert(0, own_file.parent)
    groups = {entry.name for folder in search for entry in folder.iterdir() if entry.is_dir()}
    choices, values = parse_overrides(overrides, groups)
    own = read_file(own_file) if own_file else {}
    _require_blanks_filled(own, [*choices, *(key for key, _ in values)])
    try:
        with without_byte_order_marks(search) as readable:
            tree = _compose(readable, own, choices)
        for key, value in values:
            OmegaConf.update(tree, key, value, force_add=True)
        plain = cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except MissingConfigException as error:
        raise InputError(_missing(error, groups)) from None
    except RecursionError:
        raise InputError(
            f"A file in {', '.join(map(str, search[:-1]))} includes itself through `defaults`. Remove that entry. "
            "To build on a shipped file, give yours another name."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot compose the configuration from {', '.join(map(str, search))}: {error}") from None
    require(
        "experiment" not in plain,
        "An experiment is chosen with experiment=NAME or in a `defaults` list, and the first line of its file "
        "must be `# @package _global_`.",
    )
    return _with_homes_expanded(build(Config, plain))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(as_plain(config))


def _require_blanks_filled(own: dict[str, Any], given: Sequence[str]) -> None:
    """`???` asks for a value on the command line, but Hydra would take the default in its place."""
    for key, value in flatten(own).items():
        is_given = any(f"{key}.".startswith(f"{name}.") for name in given)
        require(value != "???" or is_given, f"Your file leaves {key} open with ???. Add {key}=... to the command.")


def _missing(error: MissingConfigException, groups: set[str]) -> str:
    group, _, choice = (error.missing_cfg_file or "").rpartition("/")
    advice = "Correct the name, or add its folder with --config-dir."
    if not group:
        is_choice = ":" in choice or "=" in choice
        spelling = "Under `defaults`, a choice is written `- model: tiny`, with a space after the colon."
        return f"{choice} is no config. {spelling if is_choice else advice}"
    if group.partition("/")[0] not in groups:
        return f"There is no group {group}. The groups are: {', '.join(GROUPS)}. {advice}"
    return f"{group}={choice} does not exist (there are: {', '.join(error.options or []) or 'none'}). {advice}"


def _compose(search: list[Path], own: dict[str, Any], choices: dict[str, str]) -> DictConfig:
    ConfigStore.instance().store("attnres_defaults", defaults(Config))
    # Hydra lets a file win over every group. One that spells out the whole model, as a run's config.yaml does,
    # would so undo every group on the command line. And any file could undo `residual=` or `optim=`.
    is_whole = flatten(own).keys() >= key_types(Config).keys() - flatten(defaults(Config)).keys()
    winners = {group: choice for group, choice in choices.items() if is_whole or group in ("residual", "optim")}
    with hydra.initialize_config_dir(str(search[0]), version_base="1.3"):
        nothing = {"defaults": [*({group: None} for group in GROUPS), "_self_"]}
        on_top = _compose_file(nothing, winners, search) if winners else OmegaConf.create()
        if "model" in on_top:
            own = own | {"model": {}}
        tree = _compose_file(own | {"defaults": _on_top_of_base(own.get("defaults") or [])}, choices, search)
    tree.merge_with(on_top)
    return tree


def _compose_file(content: dict[str, Any], choices: dict[str, str], search: list[Path]) -> DictConfig:
    search_path = {"hydra": {"searchpath": [f"file://{folder}" for folder in search[1:]]}}
    ConfigStore.instance().store("attnres_primary", content | search_path)
    listed = {*GROUPS, *(group for entry in content["defaults"] if isinstance(entry, dict) for group in entry)}
    picks = [
        f"{'' if group in listed else '+'}{group}={choice}" for group, choice in choices.items() if choice != "null"
    ]
    return hydra.compose("attnres_primary", picks)


def _with_homes_expanded(config: Config) -> Config:
    """A shell does not expand `~` after `=` or `[`."""
    data, origin = config.data, config.checkpoint.init_from
    return replace(
        config,
        run=replace(config.run, dir=expanduser(config.run.dir)),
        data=replace(data, paths=tuple(map(expanduser, data.paths)), val_paths=tuple(map(expanduser, data.val_paths))),
        checkpoint=replace(config.checkpoint, init_from=origin and expanduser(origin)),
    )


def _on_top_of_base(entries: Any) -> list[Any]:
    """A user's defaults list, changed to start from ours: so a file need hold only what it changes."""
    require(isinstance(entries, list), f"defaults={entries} must be a list, such as [model: tiny, _self_].")
    added, chosen = [_BASE], {}
    for entry in entries:
        keys = list(map(str, entry)) if isinstance(entry, dict) else []
        require(len(keys) < 2, f"`defaults` has {' and '.join(keys)} in one entry. Begin each with its own `- `.")
        group = keys[0].removeprefix("override ").lstrip("/") if keys else ""
        if group in GROUPS:
            require(group not in chosen, f"`defaults` chooses {group} twice. Remove one of the entries.")
            (chosen[group],) = entry.values()
        else:
            added.append(entry)
    overriding = [{f"override /{group}": choice} for group, choice in chosen.items()]
    return [*added, *([] if "_self_" in added else ["_self_"]), *overriding]
