"""`model=auto`: the section `model` of another model, which stands in for the defaults."""

import json
from os.path import expanduser
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import as_plain, build
from attnres_train.config.yaml_files import read_yaml
from attnres_train.files.last_checkpoint import FOLDER, has_saved, last_saved
from attnres_train.files.remote import AnyPath, Remote, any_path
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.hub import locate
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe

MARK = "_auto_"  # the only key of configs/model/auto.yaml


def source_section(values: dict[str, Any], subfolder: str) -> dict[str, Any]:
    """`values` are the whole configuration, not yet checked."""
    given = {"model.source": values["model"]["source"]}
    given |= {f"checkpoint.{name}": values["checkpoint"][name] for name in ("init_from", "fork_from")}
    key, source = next(((key, source) for key, source in given.items() if source), ("", ""))
    require(
        source and isinstance(source, str),
        "model=auto needs a Hugging Face name or folder: in checkpoint.init_from to continue that model, or in "
        "model.source to take only its architecture.",
    )
    run_dir = Path(expanduser(str(values["run"]["dir"])), subfolder)
    if has_saved(run_dir) and (run_dir / "config.yaml").exists():  # so resuming needs no source
        saved: Any = OmegaConf.to_container(read_yaml(run_dir / "config.yaml")[1])
        if saved.get("model", {}).get("source") == source:
            return dict(saved["model"])
    section: dict[str, Any] = _section_of(key, expanduser(source)) | {"source": source}
    tp = values["parallel"]["tp"]
    if key != "checkpoint.fork_from" and isinstance(tp, int) and tp > 1:  # which splits the vocabulary evenly
        section["vocab_size"] = -(-section["vocab_size"] // tp) * tp
    return section


def _section_of(key: str, name: str) -> dict[str, Any]:
    if manifest := _newest_manifest(any_path(name)):
        section = dict(manifest.get("config", {}).get("model", {}))
        require(not section.get("custom"), f"{key}={name} has sublayers of your own. Give its config.yaml with -cn.")
        if key != "checkpoint.fork_from" and manifest.get("config", {}).get("stages"):  # which may have changed it
            section = as_plain(Recipe(build(Config, manifest["config"])).at(manifest["progress"]["step"]).config.model)
        return section | {"family": section.get("family") or "attnres"}
    return Description(locate(key, name, with_weights=False)).model_section()


def _newest_manifest(origin: AnyPath) -> dict[str, Any] | None:
    last = last_saved(origin) if isinstance(origin, Path) else None
    if last and last.parent != origin / FOLDER:
        origin = last
    for pattern in ("manifest.json", "step_*[0-9]/manifest.json", "checkpoints/step_*[0-9]/manifest.json"):
        try:
            names = (origin / pattern).matches() if isinstance(origin, Remote) else map(str, origin.glob(pattern))
            if newest := max(names, default=None):
                return dict(json.loads(any_path(newest).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read the checkpoint in {origin}: {error}. Name another.") from None
    return None
