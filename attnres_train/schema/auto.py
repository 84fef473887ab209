"""`model=auto`: the section `model` of another model, which stands in for the defaults."""

from os.path import expanduser
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from attnres_parallel.runtime.errors import require
from attnres_train.config.yaml_files import read_yaml
from attnres_train.files.settings import read_object
from attnres_train.pretrained.description import Description
from attnres_train.pretrained.hub import files_in, locate

MARK = "_auto_"  # the only key of configs/model/auto.yaml


def source_section(values: dict[str, Any]) -> dict[str, Any]:
    """`values` are the whole configuration, not yet checked."""
    key = "model.source" if values["model"]["source"] else "checkpoint.init_from"
    source = values["model"]["source"] or values["checkpoint"]["init_from"]
    require(
        isinstance(source, str),
        "model=auto needs a Hugging Face name or folder: in checkpoint.init_from to continue that model, or in "
        "model.source to take only its architecture.",
    )
    run_dir = Path(expanduser(str(values["run"]["dir"])))
    if (run_dir / "last_checkpoint").exists() and (run_dir / "config.yaml").exists():  # so resuming needs no source
        saved: Any = OmegaConf.to_container(read_yaml(run_dir / "config.yaml")[1])
        if saved.get("model", {}).get("source") == source:
            return dict(saved["model"])
    return _section_of(key, expanduser(source)) | {"source": source}


def _section_of(key: str, name: str) -> dict[str, Any]:
    patterns = ("manifest.json", "step_*[0-9]/manifest.json", "checkpoints/step_*[0-9]/manifest.json")
    if manifests := files_in(Path(name), patterns):
        section = dict(read_object(manifests[-1]).get("config", {}).get("model", {}))
        require(not section.get("custom"), f"{key}={name} has sublayers of your own. Give its config.yaml with -cn.")
        return section | {"family": section.get("family") or "attnres"}
    return Description(locate(key, name, with_weights=False)).model_section()
