"""Finds run folders and reads them."""

import json
import math
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import flatten
from attnres_train.monitor.depth_plots import MATRICES, PROFILES, as_arrays
from attnres_train.monitor.drawing import Floats
from attnres_train.monitor.run_folder import require_known_format, task_scores
from attnres_train.schema.keys import in_effect

TAIL_SHARE = 0.05  # of the steps. One step's training loss is too noisy to compare runs by.
_METRICS = (
    "tokens",
    "flops",
    "seconds",
    "loss",
    "train/mean_loss",
    "val_loss",
    "val_set",
    "val_data",
    "skipped_steps",
    "grad_norm",
    "expert_load_min",
    "expert_load_max",
)
_USED = frozenset(["step", *_METRICS])
FAMILIES = ("data/loss/", "val_loss/", "eval/")  # the beginnings of names that go on with a source or a task
COSTS = ("tokens", "flops", "seconds")
_WAY_OUT = "Restore the file, or leave this run out."


@dataclass(frozen=True, eq=False)
class Run:
    """What one run folder has logged."""

    name: str
    config: dict[str, Any]  # by dotted key
    state: str
    step: int
    metrics: dict[str, dict[int, float]]  # by name, then by rising step. A null is NaN, and an unlogged name is absent.
    diagnosed_step: int
    diagnostics: dict[str, Floats]  # of that step
    has_unknown_past: bool = False  # it began from weights whose cost is not in its metrics
    has_other_validation: bool = False  # than the report's, so its `val_loss` has been taken out
    logs_means: bool = False  # its `loss` is that of all steps since the row before. Release 0.1 logged one step's
    parent: dict[str, Any] | None = None  # the configuration of `checkpoint.init_from`, if that is a run here
    stages: dict[str, float] = field(default_factory=dict)  # the step after which each began, by name

    @property
    def seed(self) -> str:
        return str(self.config.get("run.seed"))

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def diverged(self) -> bool:
        return self.state == "failed" and bool(self.final("skipped_steps"))

    @property
    def validation_samples(self) -> tuple[Any, ...]:
        """The keys that choose which held-out samples are scored."""
        keys = ["eval.tokens"] if self.config.get("eval.tokens") else ["eval.batches", "train.global_batch"]
        return tuple(self.config.get(key) for key in [*keys, "train.seq_len"])

    def series(self, name: str) -> dict[int, float]:
        """Returns a metric as it is drawn.

        A validation adds a row, so the next one's training loss may be of a step or two, and would look like a spike.
        Such a row joins its neighbour.
        """
        values = self.metrics.get(name, {})
        if name != "loss" or not self.logs_means:
            return values
        rows: list[tuple[int, int, float]] = []  # the last step, the number of steps, and their mean
        for step, span in _spans(values).items():
            loss = values[step]
            if rows and 2 * min(span, rows[-1][1]) < self.config.get("log.every", 1) and rows[-1][0] > 1:
                _, earlier_span, earlier_loss = rows.pop()
                loss, span = statistics.fmean([earlier_loss, loss], [earlier_span, span]), earlier_span + span
            rows.append((step, span, loss))
        return {step: loss for step, _, loss in rows}

    def final(self, name: str) -> float | None:
        """None if it was never logged. NaN if it ended as null: an earlier value would hide a run that diverged."""
        values = self.metrics.get(name)
        if not values:
            return None
        last = max(values)
        if name != "loss" or math.isnan(values[last]):
            return values[last]
        spans = _spans(values)
        tail = [step for step, value in values.items() if last - step <= TAIL_SHARE * last and not math.isnan(value)]
        return statistics.fmean(
            [values[step] for step in tail], [spans[step] if self.logs_means else 1 for step in tail]
        )


def _spans(losses: dict[int, float]) -> dict[int, int]:
    """A row's loss is the mean since the row before it, so it weighs as many steps."""
    return dict(zip(losses, np.diff(list(losses), prepend=0), strict=True))


def load_runs(paths: Sequence[Path]) -> list[Run]:
    folders: dict[Path, Path] = {}
    for path in paths:
        with _reading(path):
            require(path.is_dir(), f"{path} is not a folder. Name a run's folder (its run.dir), or a folder of them.")
            found = list(_run_folders(path, set()))
        require(found, f"{path} holds no run. A run's folder (its run.dir) has config.yaml and metrics.jsonl.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    absolute = [Path(os.path.normpath(folder.absolute())) for folder in folders.values()]
    root = os.path.commonpath([folder.parent for folder in absolute])
    names = [str(folder.relative_to(root)) for folder in absolute]
    runs = [_load_run(folder, name) for folder, name in zip(folders.values(), names, strict=True)]
    require(
        any(run.metrics for run in runs),
        f"No metrics.jsonl in {', '.join(map(str, paths))} has a row yet. Try again once a step is logged.",
    )
    return runs


def _run_folders(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path.resolve() in seen:  # links can form a loop
        return
    seen.add(path.resolve())
    # A run that has not logged a step yet still belongs in the list.
    if (path / "metrics.jsonl").exists() or all((path / name).exists() for name in ("config.yaml", "status.json")):
        yield path
        return
    if (path / "study.json").exists() and (path / "ladder").is_dir():
        path /= "ladder"  # the tuning seed chose the rates, so its luck must not count in a verdict
    for child in sorted(path.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _run_folders(child, seen)


def _load_run(folder: Path, name: str) -> Run:
    require_known_format(folder)
    config = _read_config(folder / "config.yaml")
    path = folder / "metrics.jsonl"
    rows = _read_log(path, _used_of)
    state, status_step = _read_status(folder / "status.json")
    if state in ("finished", "stopped"):  # only then is the status's step the end
        rows = [row for row in rows if row["step"] <= status_step]
    require(rows or state != "finished", f"{path} is missing or empty, though the run has finished. {_WAY_OUT}")
    step = max(rows[-1]["step"] if rows else 0, status_step if state == "finished" else 0)
    state = state or ("finished" if step == config.get("train.steps") else "unfinished")

    names = [*_METRICS, *sorted({key for row in rows for key in row if key.startswith(FAMILIES)})]
    metrics = {key: {row["step"]: _number(row, key, path) for row in rows if key in row} for key in names}
    metrics["val_set"] |= metrics.pop("val_data")  # the held-out tokens, which release 0.2 logged as `val_set`
    means = metrics.pop("train/mean_loss")
    metrics["loss"] = {at: loss if math.isnan(loss) else means.get(at, loss) for at, loss in metrics["loss"].items()}
    stages = _stages(config, metrics["tokens"])
    for scored_step, scores in _read_scores(folder / "evals.jsonl", step).items():
        for key, score in scores.items():
            metrics[key] = dict(sorted((metrics.get(key, {}) | {scored_step: score}).items()))
    logged = {key: values for key, values in metrics.items() if values}
    require(not rows or "loss" in logged, f"{path} has no row with a loss. {_WAY_OUT}")
    inherited = _inherited(folder, config)
    for key, cost in (inherited or {}).items():
        if key in logged:
            logged[key] = {step: value + cost for step, value in logged[key].items()}
    diagnostics = _read_diagnostics(folder / "diagnostics.jsonl", step)
    return Run(
        name,
        config,
        state,
        step,
        logged,
        *diagnostics,
        has_unknown_past=inherited is None,
        logs_means=bool(means),
        parent=_parent_config(config),
        stages={stage: start for stage, start in stages.items() if 0 < start < step},
    )


def _stages(config: dict[str, Any], tokens: dict[int, float]) -> dict[str, float]:
    """Returns the step after which each stage begins, and each change of keys at a resume or a fork."""
    starts: dict[str, float] = {}
    with suppress(TypeError, KeyError, ValueError):  # the marks are not worth a report
        for key, value in config.items():
            if value and (found := re.fullmatch(r"stages\.([^.]+)\.(first_step|after_tokens)", key)):
                is_step = found[2] == "first_step"
                starts[found[1]] = value - 1 if is_step else float(np.interp(value, [*tokens.values()], [*tokens]))
        for period in config.get("history.earlier") or ():
            starts[f"other keys from step {period['until_step'] + 1}"] = period["until_step"]
    return starts


def _parent_folder(origin: str) -> Path:
    return Path(origin).parents[1] if re.fullmatch(r"step_\d+", Path(origin).name) else Path(origin)


def _parent_config(config: dict[str, Any]) -> dict[str, Any] | None:
    with suppress(InputError, IndexError, TypeError, KeyError):
        return _read_config(_parent_folder(config["checkpoint.init_from"]) / "config.yaml")
    return None


def _inherited(folder: Path, config: dict[str, Any], depth: int = 0) -> dict[str, float] | None:
    """What the weights that a run began from had cost. Release 0.1 did not record it, so its parent is asked."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        recorded = json.loads((folder / "origin.json").read_bytes())
        return {key: float(recorded[key]) for key in COSTS}
    if not (origin := config.get("checkpoint.init_from")):
        return dict.fromkeys(COSTS, 0)
    with suppress(InputError, OSError, IndexError, KeyError, TypeError):
        checkpoint = re.fullmatch(r"step_(\d+)", Path(origin).name)
        parent = _parent_folder(origin)
        rows = _read_log(parent / "metrics.jsonl", _used_of)
        rows = [row for row in rows if not checkpoint or row["step"] == int(checkpoint[1])]
        before = _inherited(parent, _read_config(parent / "config.yaml"), depth + 1) if depth < 16 else None
        return before and {key: before[key] + rows[-1][key] for key in COSTS}
    return None


def _read_config(path: Path) -> dict[str, Any]:
    with _reading(path):
        try:
            nested: Any = OmegaConf.to_container(OmegaConf.create(path.read_text(encoding="utf-8")))
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, AssertionError):  # the last for a bare number
            raise InputError(f"{path} is not YAML in UTF-8. {_WAY_OUT}") from None
    config = flatten(nested) if isinstance(nested, dict) else {}
    require(isinstance(config.get("residual.name"), str), f"{path} has no residual.name. {_WAY_OUT}")
    return {key: in_effect(key, value) for key, value in config.items()}


def _read_status(path: Path) -> tuple[str | None, int]:
    if not path.exists():
        return None, 0
    with _reading(path):
        try:
            status = json.loads(path.read_bytes())
            return str(status["state"]), int(status["step"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and the run is judged by its last logged step.") from None


def _used_of(row: dict[str, Any]) -> dict[str, Any]:
    """Most of a row is not reported. All rows share one copy of each name."""
    return {sys.intern(key): value for key, value in row.items() if key in _USED or key.startswith(FAMILIES)}


def _read_log(
    path: Path, keep: Callable[[dict[str, Any]], dict[str, Any]] = dict, restarts_void: bool = True
) -> list[dict[str, Any]]:
    """The rows that count. A restart voids every row from its first step on, whether or not it gets as far again."""
    if not path.exists():
        return []
    rows: list[dict[str, Any]] = []
    with _reading(path), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
                row["step"] = int(row["step"])
            except (ValueError, KeyError, TypeError, OverflowError):
                is_torn = not line.endswith(b"\n")
                require(
                    is_torn or not line.strip(),
                    f"Line {number} of {path} is not a JSON object with a step, in UTF-8. Correct or delete the line.",
                )
                continue
            while restarts_void and rows and rows[-1]["step"] >= row["step"]:
                rows.pop()
            rows.append(keep(row))
    return rows


def _read_scores(path: Path, last_step: int) -> dict[int, dict[str, float]]:
    """`eval` adds rows in any order of steps. Of two for one step and task, the later counts."""
    scores: dict[int, dict[str, float]] = {}
    for row in _read_log(path, restarts_void=False):
        try:
            if row["step"] <= last_step:
                scores.setdefault(row["step"], {}).update(task_scores(row))
        except AttributeError:
            raise InputError(f"Step {row['step']} of {path} does not hold scores by task. Delete that line.") from None
    return scores


def _number(row: dict[str, Any], key: str, path: Path) -> float:
    value = row[key]
    if value is not None and type(value) not in (int, float):
        raise InputError(f"{path} has {key}={value!r} at step {row['step']}. Make it a number or null.")
    return float(value) if value is not None and math.isfinite(value) else math.nan


def _read_diagnostics(path: Path, last_step: int) -> tuple[int, dict[str, Floats]]:
    as_text = _read_log(path, lambda row: {"step": row["step"], "text": json.dumps(row)})  # a fraction of the memory
    rows = [json.loads(row["text"]) for row in [row for row in as_text if row["step"] <= last_step][-1:]]
    if not rows:
        return 0, {}
    problem = f"Step {rows[-1]['step']} of {path} does not hold lists of numbers by depth. Delete that line."
    try:
        arrays = as_arrays(rows[-1])
    except (ValueError, TypeError):
        raise InputError(problem) from None
    require(all(arrays[key].ndim == 1 for key in PROFILES if key in arrays), problem)
    require(all(arrays[key].ndim == 2 and len(arrays[key]) > 2 for key in MATRICES if key in arrays), problem)
    return rows[-1]["step"], arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}. {_WAY_OUT}") from None
