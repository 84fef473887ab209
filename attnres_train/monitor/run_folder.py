"""The small files in `run.dir`."""

import json
import math
import os
import re
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.config.secrets import concealed
from attnres_train.files.disk import replace_bytes, replace_text, require_format, writing
from attnres_train.files.last_checkpoint import MARKER, saved_step
from attnres_train.monitor.software import this_start

FORMAT_VERSION = 1

State = Literal["running", "stopped", "finished", "failed"]
Rows = Literal["metrics", "diagnostics", "layers", "evals", "abandoned_evals", "starts"]
# The files that a run replaces or adds to.
_OWN_FILES = (
    *("config.yaml", "run.json", "status.json", "origin.json", "saved.json", MARKER),
    *(f"{rows}.jsonl" for rows in get_args(Rows)),
)


def require_known_format(folder: Path) -> None:
    """A `run.json` that is missing or damaged passes: only a job that opens the folder needs the file."""
    path = folder / "run.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        require_format(path, json.loads(path.read_bytes())["format_version"], FORMAT_VERSION)


def require_own_folder(folder: Path) -> None:
    """Refuses a folder that is not yet a run's, if the run would replace a file in it."""
    require_known_format(folder)
    if _run_id(folder) or saved_step(folder) or read_status(folder).keys() == {"state", "step", "reason"}:
        return
    taken = [name for name in _OWN_FILES if os.path.lexists(folder / name)]
    with suppress(OSError):
        if not re.fullmatch(rb"(process \d+ on .*)?", (folder / "lock").read_bytes()):
            taken.append("lock")
    require(
        not taken,
        f"run.dir={folder} holds {', '.join(taken)}, which no run has written and this one would replace. "
        f"Choose a folder of its own, such as run.dir={folder / 'run'}.",
    )


def identify(folder: Path) -> str:
    """The run's id. The first call makes the folder a run's."""
    path = folder / "run.json"
    if not path.exists():
        replace_text(path, json.dumps({"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}) + "\n")
    if not (run_id := _run_id(folder)):
        raise InputError(f"{path} is damaged. Delete it, and the run goes on as a new one in W&B.")
    return run_id


def _run_id(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / "run.json").read_bytes())
        return str(content["id"]) if "format_version" in content else None
    return None


def write_status(folder: Path, state: State, step: int, reason: str | None = None) -> None:
    status = {"state": state, "step": step, "reason": concealed(reason)}
    replace_text(folder / "status.json", json.dumps(status) + "\n")


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    try:
        return dict(json.loads((folder / "status.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def record_failure(folder: Path, reason: str) -> None:
    with suppress(OSError, RunError):  # the first error is the one to show
        write_status(folder, "failed", read_status(folder).get("step", 0), reason)


def append_row(folder: Path, rows: Rows, row: dict[str, Any]) -> None:
    path = folder / f"{rows}.jsonl"
    _unshare(path)
    with writing(path), path.open("ab", buffering=0) as file:
        line = (json.dumps(without_nan(row), default=str) + "\n").encode()
        end = file.seek(0, os.SEEK_END)
        if file.write(line) != len(line):
            file.truncate(end)  # or the next row would join the torn one
            raise OSError("the disk is full")


def _unshare(path: Path) -> None:
    """After `cp -al`, a change in place would also change the other folder's file."""
    with writing(path):
        if path.exists() and path.stat().st_nlink > 1:
            replace_bytes(path, path.read_bytes())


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

    def __init__(self, path: Path, config_yaml: str, step: int) -> None:
        """The run goes on after `step`."""
        self.path = path
        with writing(path):
            self.run_id = identify(path)
            for rows in (path / f"{name}.jsonl" for name in get_args(Rows)):
                if rows.exists():
                    _unshare(rows)
                    os.truncate(rows, rows.read_bytes().rfind(b"\n") + 1)  # drops a torn line
            self._abandon_scores_after(step)
            self._keep_edited_config(config_yaml)
        self.append("starts", {"step": step, **this_start(), "config_crc32": zlib.crc32(config_yaml.encode())})
        replace_text(path / "config.yaml", config_yaml)

    def append(self, rows: Rows, row: dict[str, Any]) -> None:
        append_row(self.path, rows, row)

    def logged_steps(self, rows: Rows = "metrics") -> list[int]:
        path = self.path / f"{rows}.jsonl"
        return list(map(int, re.findall(rb'(?m)^\{"step": (\d+)', path.read_bytes()))) if path.exists() else []

    def _abandon_scores_after(self, step: int) -> None:
        """They belong to weights that the run has gone back from."""
        if max(self.logged_steps("evals"), default=0) <= step:
            return
        path = self.path / "evals.jsonl"
        kept = []
        with (self.path / "abandoned_evals.jsonl").open("ab") as abandoned:
            for line in path.read_bytes().splitlines(keepends=True):
                if (found := re.match(rb'\{"step": (\d+)', line)) and int(found[1]) > step:
                    abandoned.write(line)
                else:
                    kept.append(line)
        replace_bytes(path, b"".join(kept))

    def _keep_edited_config(self, config_yaml: str) -> None:
        """A `config.yaml` that no start is known to have written may hold the user's edits, so a copy stays."""
        path, starts = self.path / "config.yaml", self.path / "starts.jsonl"
        if not path.exists() or (content := path.read_bytes()) == config_yaml.encode():
            return
        if not (starts.exists() and f'"config_crc32": {zlib.crc32(content)}}}'.encode() in starts.read_bytes()):
            names = (self.path / f"config.before{number or ''}.yaml" for number in count())
            text = concealed(content.decode(errors="surrogateescape"))  # release 0.2 stored secrets in it
            replace_bytes(next(name for name in names if not name.exists()), text.encode(errors="surrogateescape"))


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
