"""From Hydra's flags and overrides to a tree of plain values.

Later wins: the dataclasses' defaults, the groups, the experiment, the user's file, the command line's keys.
Hydra finds the files and their order, and `layers.py` says how each one wins.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config import secrets, targets
from attnres_train.config.layers import Layering
from attnres_train.config.overrides import GROUPS, TARGETED, parse_overrides
from attnres_train.config.typed import defaults, flatten, key_types
from attnres_train.config.yaml_files import LEFT_OPEN, YamlFolder, read_yaml

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_DEFAULTS, _PRIMARY = "attnres_defaults", "attnres_primary"  # in Hydra's store


class Composed(NamedTuple):
    """The merged layers."""

    values: dict[str, Any]
    last_set: dict[str, int]  # for each key that a layer gives, the number of the last one. A stage's count as plain


def compose(
    layering: Layering,
    overrides: Sequence[str],
    folders: Sequence[str],
    name: str | Mapping[str, Any] | None,
    is_trusted: bool = True,
    base: Mapping[str, Any] | None = None,
) -> Composed:
    """`folders` are searched for groups ahead of the shipped ones. `name` is the user's own file, or its content.

    The modules that a trusted configuration names may be imported from then on. `base` replaces defaults of the schema.
    """
    for folder in folders:
        require(Path(folder).is_dir(), f"The config folder {folder} does not exist. Correct --config-dir or -cp.")
    search = [*(Path(folder).resolve() for folder in folders), SHIPPED]
    own_file = _find_file(name, [*search[:-1], Path.cwd()]) if name and isinstance(name, str) else None
    if own_file and own_file.parent not in search:
        search.insert(0, own_file.parent)
    groups = {entry.name for folder in search for entry in _folders_of_yaml(folder)}
    known = layering.known
    choices, values = parse_overrides(overrides, groups, known)
    user_values = _read_own_file(own_file) if own_file else dict(name) if isinstance(name, Mapping) else {}
    try:
        tree, layers = _merge_groups(layering, search, user_values, choices, base or {})
        if "history" in user_values or (own_file and own_file.with_name("run.json").exists()):
            layers = []  # a saved configuration has every key, whether or not the user gave it
        for key, value in values:
            layers = [*layers, {key: value}]
            tree = layering.assign(tree, key.replace("[", ".").replace("]", "").split("."), value)
        plain = secrets.resolved(tree, layering.is_argument)
    except MissingConfigException as error:
        raise InputError(_missing(error, groups)) from None
    except RecursionError:
        raise InputError(
            f"A file in {', '.join(map(str, search[:-1]))} includes itself through `defaults`. Remove that entry. "
            "To build on a shipped file, give yours another name."
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"Cannot compose the configuration from {', '.join(map(str, search))}: {error}") from None
    for section in TARGETED:
        _gather_arguments(plain[section], {name.split(".")[1] for name in known if name.startswith(f"{section}.")})
    named = flatten(plain).get("run.import_paths")
    targets.allow(
        targets.modules_in(plain) if is_trusted else (),
        [
            *search[:-1],
            *(Path(str(name)).expanduser().resolve() for name in (named if isinstance(named, list) else ())),
        ],
    )
    for key, value in flatten(plain).items():
        require(value != LEFT_OPEN, f"Your file leaves {key} open with ???. Add {key}=... to the command.")
    require(
        "experiment" not in plain,
        "An experiment is chosen with experiment=NAME or in a `defaults` list, and the first line of its file "
        "must be `# @package _global_`.",
    )
    numbered = ((key, number) for number, layer in enumerate(layers) for key in flatten(layer))
    return Composed(plain, {layering.plain(key): number for key, number in numbered})


def _gather_arguments(section: Any, known: set[str]) -> None:
    """Beside a `_target_`, the keys that are not ours are the class's."""
    if isinstance(section, dict) and section.get(targets.KEY):
        others = {name: section.pop(name) for name in section.keys() - known}
        section |= {"name": targets.CUSTOM, "arguments": (section.get("arguments") or {}) | others}


def _folders_of_yaml(folder: Path) -> set[Path]:
    """Data and runs often lie beside a user's file, and are no groups."""
    folders = {path.parent for path in folder.glob("*/*.yaml")}
    return {folder for folder in folders if folder.name in GROUPS or not (folder / "run.json").exists()}


def _find_file(name: str, folders: list[Path]) -> Path:
    paths = [folder / (name + ending) for folder in folders for ending in (".yaml", ".yml", "")]
    found = [path.resolve() for path in paths if path.is_file()]
    places = ", ".join(map(str, folders))
    require(found, f"--config-name {name}: no such file in {places}. Give its folder with --config-dir.")
    return found[0]


def _read_own_file(path: Path) -> dict[str, Any]:
    file_values = cast(dict[str, Any], OmegaConf.to_container(read_yaml(path)[1]))
    require("hydra" not in file_values, f"{path} has a `hydra` section, which would have no effect. Remove it.")
    for group in GROUPS:
        advice = "Give it keys, or choose a group under `defaults:`."
        require(
            isinstance(file_values.get(group, {}), dict), f"{path} has `{group}: {file_values.get(group)}`. {advice}"
        )
    return file_values


def _missing(error: MissingConfigException, groups: set[str]) -> str:
    group, _, choice = (error.missing_cfg_file or "").rpartition("/")
    advice = "Correct the name, or add its folder with --config-dir."
    if choice == LEFT_OPEN:
        return f"Your file leaves the choice of {group} open with ???. Add {group}=... to the command."
    if not group:
        is_choice = ":" in choice or "=" in choice
        spelling = "Under `defaults`, a choice is written `- model: tiny`, with a space after the colon."
        return f"{choice} is no config. {spelling if is_choice else advice}"
    if group.partition("/")[0] not in groups:
        return f"There is no group {group}. The groups are: {', '.join(GROUPS)}. {advice}"
    return f"{group}={choice} does not exist (there are: {', '.join(error.options or []) or 'none'}). {advice}"


def _merge_groups(
    layering: Layering,
    search: list[Path],
    user_values: dict[str, Any],
    choices: dict[str, str],
    base: Mapping[str, Any],
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the merged files, and each of them in order."""
    Plugins.instance().register(YamlFolder)
    ConfigStore.instance().store(_DEFAULTS, {})
    # Hydra lets a file win over every group. One that spells out the whole model, as a run's config.yaml does,
    # would so undo every group on the command line. And any file could undo `residual=` or `optim=`.
    is_whole = _is_whole(user_values, layering.schema)
    winners = {group: choice for group, choice in choices.items() if is_whole or group in ("residual", "optim")}
    with hydra.initialize(version_base="1.3"):
        nothing = {"defaults": [*({group: None} for group in GROUPS), "_self_"]}
        on_top = _layers_of(nothing, winners, search) if winners else []
        if any("model" in layer for _, layer in on_top):
            user_values = user_values | {"model": {}}
        sections = {section for _, layer in on_top for section in layer}
        user_values = user_values | {
            group: {} for group in TARGETED if group in sections and user_values.get(group, {}).get(targets.KEY)
        }
        layers = _layers_of(
            user_values | {"defaults": _on_top_of_base(user_values.get("defaults") or [])}, choices, search
        )
    tree = layering.apply(json.loads(json.dumps(defaults(layering.schema))), base)
    for file, layer in [*layers, *on_top]:
        if "history" not in layer:  # a saved configuration has every key, also those that others override
            layering.require_one_alternative(layer, file)
        tree = layering.apply(tree, layer)
    return tree, [layer for _, layer in [*layers, *on_top]]


def _is_whole(values: Mapping[str, Any], schema: type) -> bool:
    return flatten(values).keys() >= key_types(schema).keys() - flatten(defaults(schema)).keys()


def _layers_of(
    content: dict[str, Any], choices: dict[str, str], search: list[Path]
) -> list[tuple[str, dict[str, Any]]]:
    """Each file that a file with this content brings in, itself too, in order: its name, and its keys from the top."""
    search_path = {"hydra": {"searchpath": [f"yaml://{folder}" for folder in search]}}
    ConfigStore.instance().store(_PRIMARY, {"defaults": content["defaults"]} | search_path)
    listed = {*GROUPS, *(group for entry in content["defaults"] if isinstance(entry, dict) for group in entry)}
    picks = [
        f"{'' if group in listed else '+'}{group}={choice}" for group, choice in choices.items() if choice != "null"
    ]
    layers = []
    for entry in GlobalHydra.instance().config_loader().compute_defaults_list(_PRIMARY, picks, RunMode.RUN).defaults:
        name = entry.config_path or ""
        if name == _DEFAULTS or name.startswith("hydra/"):
            continue
        file, layer = "Your file", content
        if name != _PRIMARY:
            paths = (folder / (name.removesuffix(".yaml") + ".yaml") for folder in search)
            path = next(path for path in paths if path.is_file())
            file, layer = str(path), cast(dict[str, Any], OmegaConf.to_container(read_yaml(path)[1]))
        layer = {key: value for key, value in layer.items() if key != "defaults"}
        for section in reversed(entry.package.split(".") if entry.package else []):
            layer = {section: layer}
        layers.append((file, layer))
    return layers


def _on_top_of_base(entries: Any) -> list[Any]:
    """A user's defaults list, changed to start from ours: so a file need hold only what it changes."""
    require(isinstance(entries, list), f"defaults={entries} must be a list, such as [model: tiny, _self_].")
    added = ["_attnres_base"]
    chosen = {}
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
