"""The file `last_checkpoint` in `run.dir`, which tells a new run from one that has lost its checkpoints.

It holds a checkpoint's name, or its whole path if that lies outside the run's folder.
"""

import re
from contextlib import suppress
from pathlib import Path

from attnres_train.files.disk import replace_text
from attnres_train.files.remote import AnyPath, any_path

MARKER = "last_checkpoint"
FOLDER = "checkpoints"  # in `run.dir`


def has_saved(run_dir: Path) -> bool:
    return (run_dir / MARKER).exists()


def record_save(run_dir: Path, checkpoint: AnyPath, is_elsewhere: bool) -> None:
    replace_text(run_dir / MARKER, f"{checkpoint if is_elsewhere else checkpoint.name}\n")


def last_saved(run_dir: Path) -> AnyPath | None:
    with suppress(OSError, ValueError):
        if re.search(r"step_\d+$", name := (run_dir / MARKER).read_text(encoding="utf-8").strip()):
            return any_path(name) if "/" in name else run_dir / FOLDER / name
    return None


def saved_step(run_dir: Path) -> int:
    """Returns the step of the run's last checkpoint, or 0."""
    last = last_saved(run_dir)
    return int(last.name.rpartition("_")[2]) if last else 0
