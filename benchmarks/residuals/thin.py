"""A run folder made small enough for the repository. `attnres report` still reads it."""

import json
import shutil
from pathlib import Path

# No times: the runs share their cores.
_METRICS = ("step", "tokens", "flops", "loss", "val_loss", "grad_norm", "lr", "depth_entropy")


def copy_thinned(run: Path, copy: Path) -> None:
    copy.mkdir(parents=True, exist_ok=True)
    for name in ("config.yaml", "status.json"):
        shutil.copy(run / name, copy)
    by_step = {row["step"]: row for row in read_rows(run / "metrics.jsonl")}  # after a restart, the last row counts
    metrics = [{name: row[name] for name in _METRICS if name in row} for row in by_step.values()]
    for name, rows in {
        "metrics.jsonl": metrics,
        "diagnostics.jsonl": read_rows(run / "diagnostics.jsonl")[-1:],
    }.items():
        (copy / name).write_text("".join(f"{json.dumps(row, separators=(',', ':'))}\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, float]]:
    return [
        json.loads(line, parse_float=lambda text: float(f"{float(text):.6g}")) for line in path.read_text().splitlines()
    ]
