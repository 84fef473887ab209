"""The small files in `run.dir`."""

import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.files.disk import replace_text, require_format, writing

FORMAT_VERSION = 1

State = Literal["running", "stopped", "finished", "failed"]
Rows = Literal["metrics", "diagnostics", "layers", "evals"]


def require_known_format(folder: Path) -> None:
    """A `run.json` that is missing or damaged passes: only a job that opens the folder needs the file."""
    path = folder / "run.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        require_format(path, json.loads(path.read_bytes())["format_version"], FORMAT_VERSION)


def write_status(folder: Path, state: State, step: int, reason: str | None = None) -> None:
    replace_text(folder / "status.json", json.dumps({"state": state, "step": step, "reason": reason}) + "\n")


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    try:
        return dict(json.loads((folder / "status.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def saved_step(folder: Path) -> int:
    """Of the run's last checkpoint, or 0."""
    with suppress(OSError, ValueError):
        return int((folder / "last_checkpoint").read_bytes().rpartition(b"_")[2])
    return 0


def record_failure(folder: Path, reason: str) -> None:
    with suppress(OSError, RunError):  # the first error is the one to show
        write_status(folder, "failed", read_status(folder).get("step", 0), reason)


def append_row(folder: Path, rows: Rows, row: dict[str, Any]) -> None:
    path = folder / f"{rows}.jsonl"
    with writing(path), path.open("ab", buffering=0) as file:
        line = (json.dumps(without_nan(row), default=str) + "\n").encode()
        end = file.seek(0, os.SEEK_END)
        if file.write(line) != len(line):
            file.truncate(end)  # or the next row would join the torn one
            raise OSError("the disk is full")


def task_scores(row: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in a row of `evals.jsonl`, by the names under which they are logged."""
    return {
        f"eval/{task}/{key.removesuffix(',none')}": float(value)
        for task, scores in row.get("results", {}).items()
        for key, value in scores.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }


class RunFolder:
    """Keeps a run's identity and configuration, and appends to its logs."""

    def __init__(self, path: Path, config_yaml: str) -> None:
        self.path = path
        with writing(path):
            self.run_id = self._identify()
            for rows in (path / f"{name}.jsonl" for name in get_args(Rows)):
                if rows.exists():
                    os.truncate(rows, rows.read_bytes().rfind(b"\n") + 1)  # drops a torn line
        replace_text(path / "config.yaml", config_yaml)

    def append(self, rows: Rows, row: dict[str, Any]) -> None:
        append_row(self.path, rows, row)

    def logged_steps(self, rows: Rows = "metrics") -> list[int]:
        path = self.path / f"{rows}.jsonl"
        return list(map(int, re.findall(rb'(?m)^\{"step": (\d+)', path.read_bytes()))) if path.exists() else []

    def _identify(self) -> str:
        path = self.path / "run.json"
        if not path.exists():
            replace_text(path, json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}) + "\n")
        try:
            return str(json.loads(path.read_bytes())["id"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and the run goes on as a new one in W&B.") from None


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
