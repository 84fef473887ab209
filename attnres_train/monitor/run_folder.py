"""The small files in `run.dir`."""

import json
import math
import os
import uuid
from pathlib import Path
from typing import Literal

from attnres_parallel.errors import InputError, require
from attnres_train.files import replace_text, writing

FORMAT_VERSION = 1

State = Literal["running", "stopped", "finished", "failed"]


def require_writable(folder: str) -> None:
    """Checks without creating anything, so that bad input leaves nothing behind."""
    try:
        existing = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"run.dir={folder} cannot be used: {error.strerror}. Choose another folder.") from None
    require(
        existing.is_dir() and os.access(existing, os.W_OK),
        f"run.dir={folder} cannot be written: {existing} is no folder, or is read-only. Choose another.",
    )


class RunFolder:
    def __init__(self, path: Path, config_yaml: str) -> None:
        self.path, self._metrics = path, path / "metrics.jsonl"
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self.run_id = self._identify()
            self._drop_torn_line()
        replace_text(path / "config.yaml", config_yaml)

    def set_status(self, state: State, step: int, reason: str | None = None) -> None:
        replace_text(self.path / "status.json", json.dumps({"state": state, "step": step, "reason": reason}) + "\n")

    def append_metrics(self, metrics: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with writing(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _identify(self) -> str:
        path = self.path / "run.json"
        if not path.exists():
            replace_text(path, json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}) + "\n")
        try:
            identity = json.loads(path.read_bytes())
            require(
                identity["format_version"] <= FORMAT_VERSION,
                f"{path} is from a newer release, with format version {identity['format_version']}. Upgrade.",
            )
            return str(identity["id"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and the run goes on as a new one in W&B.") from None

    def _drop_torn_line(self) -> None:
        if self._metrics.exists():
            os.truncate(self._metrics, self._metrics.read_bytes().rfind(b"\n") + 1)
