"""Makes this machine ready for jobs, without a network, and says what it is."""

import hashlib
import os
import subprocess
import sys
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.requirements import require_torch
from benchmarks.gpu_queue import kit
from benchmarks.gpu_queue.source import ROOT

_MODULES = ("triton", "safetensors", "numpy", "megatron", "hydra", "backports", "psutil")


def provide_packages(kit_folder: Path, site: Path) -> None:
    """For this process and those that it starts. Nothing is installed into the machine's Python."""
    require_torch()
    paths = [str(ROOT), str(ROOT / "parallel"), str(site)]
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    kit.unpack_wheels(kit_folder, site)
    invalidate_caches()
    missing = [module for module in _MODULES if not find_spec(module)]
    require(
        not missing,
        f"{sys.executable} cannot import {', '.join(missing)}. Install what is missing, or run `make gpu-kit` where "
        f"there is a network and copy its folder to {kit_folder}.",
    )


def provide_text(kit_folder: Path, folder: Path) -> None:
    """Token files of the kit's text, or without a kit of this machine's own Python source."""
    source = kit_folder / "text" if (kit_folder / "text").exists() else folder
    kit.write_text(source)
    for name in kit.TEXTS:
        if not (folder / f"{name}.idx").exists():
            words = ["prepare", str(source / f"{name}.jsonl.zst"), "--out", str(folder / name)]
            subprocess.run([sys.executable, "-m", "attnres_train", *words], check=True)


def describe(is_rehearsal: bool) -> dict[str, Any]:
    import torch

    from benchmarks.record import versions

    if is_rehearsal:
        return {"card": None, "versions": versions()}
    require(
        torch.cuda.is_available(),
        f"torch {torch.__version__} sees no GPU. Choose another Python with PYTHON=, or pass --rehearse.",
    )
    card = torch.cuda.get_device_properties(0)
    card_id = hashlib.sha256(str(card.uuid).encode()).hexdigest()[:8]  # two cards of one kind differ by a few percent
    return {"card": card.name, "card_id": card_id, "versions": versions()}
