"""Measures what `attnres tune` gains and how well `plan --cluster` predicts, on CPU ranks: python -m benchmarks.tuning

Every figure comes from the real commands under torchrun, on the standard library's source as text.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from benchmarks.record import write_record

_QUIET = "run.device=cpu wandb.mode=disabled log.every=1 eval.every=0 diagnostics.every=0 log.by_layer=false"
_FIRST_TIMED_STEP = 4
_ROUNDS = 3
_STEP = itemgetter("step_seconds")


def _shape(width: int) -> str:
    return (
        f"model.layers=4 model.hidden={width} model.heads={width // 32} model.kv_heads={width // 64} model.head_dim=32 "
        f"model.mlp_hidden={3 * width} model.moe.expert_hidden={width // 2} train.seq_len=64 train.global_batch=16"
    )


class Commands:
    """Runs the product's commands in one folder."""

    def __init__(self, folder: Path, minutes: float) -> None:
        self.folder = folder
        self._minutes = minutes
        self._runs = 0
        self.call(1, "prepare", f"{sysconfig.get_path('stdlib')}/*.py", "--out", "text")

    def call(self, ranks: int, *words: str) -> str:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(launcher if ranks > 1 else []), "-m", "attnres_train", *words]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.check_output(command, cwd=self.folder, env=environment, text=True)

    def tune(self, ranks: int, keys: Sequence[str], out: str, *flags: str) -> list[str]:
        """Returns the words that train with the result."""
        print(self.call(ranks, "tune", *keys, "--out", out, "--minutes", str(self._minutes), *flags), flush=True)
        return ["-cn", f"{out}/config.yaml"]

    def train(self, ranks: int, keys: Sequence[str], steps: int) -> dict[str, float]:
        self._runs += 1
        self.call(ranks, "train", *keys, f"train.stop_at={steps}", f"run.dir=run{self._runs}")
        lines = (self.folder / f"run{self._runs}" / "metrics.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in lines][_FIRST_TIMED_STEP - 1 :]
        speed = statistics.median(row["tokens_per_second"] for row in rows)
        step_tokens = rows[-1]["train/global_batch"] * rows[-1]["train/seq_len"]
        return {"tokens_per_second": speed, "step_seconds": step_tokens / speed, "last_loss": rows[-1]["loss"]}

    def compare(self, ranks: int, arms: Mapping[str, Sequence[str]], steps: int) -> dict[str, Any]:
        """Each arm's median run, with its gain over the first. The arms take turns, since the machine drifts."""
        rounds = [{name: self.train(ranks, keys, steps) for name, keys in arms.items()} for _ in range(_ROUNDS)]
        medians = {name: sorted((own[name] for own in rounds), key=_STEP)[_ROUNDS // 2] for name in arms}
        first = _STEP(next(iter(medians.values())))
        return {name: run | {"gain": first / _STEP(run)} for name, run in medians.items()}


def poor(commands: Commands) -> dict[str, Any]:
    """From microbatches of 1 with full recomputation, on one rank. The speeds then predict a model twice as wide."""
    given = f"{_shape(128)} train.micro_batch=1 train.recompute=full data.paths=[text] {_QUIET}".split()
    tuned = commands.tune(1, given, "poor", "--keep", "train.compile")
    return commands.compare(1, {"as given": given, "tuned": tuned}, 8) | {
        f"twice as wide, {name}": _prediction(commands, 1, [*keys, *_shape(256).split()], "poor")
        for name, keys in {"as given": given, "tuned": tuned}.items()
    }


def pipeline(commands: Commands) -> dict[str, Any]:
    """The quick start: Block AttnRes over a cached pipeline on two ranks, with Inductor among the trials."""
    given = f"experiment=quickstart data.paths=[text] {_QUIET}".split()
    tuned = commands.tune(2, given, "pipeline", "--keep", "parallel")
    wide = [*_shape(256).split(), "model.mlp_hidden=384", "train.seq_len=128"]
    arms = {"as given": given, "tuned": tuned, "tuned, with Inductor": [*tuned, "train.compile=true"]}
    return commands.compare(2, arms, 20) | {
        "twice as wide, tuned": _prediction(commands, 2, [*tuned, *wide], "pipeline")
    }


def _prediction(commands: Commands, ranks: int, keys: Sequence[str], cluster: str) -> dict[str, float]:
    planned = json.loads(commands.call(1, "plan", "--json", "--cluster", cluster, *keys))["simulated_step"]["seconds"]
    real = commands.train(ranks, keys, 12)["step_seconds"]
    return {"predicted_seconds": planned, "real_seconds": real, "error": planned / real - 1}


ROWS = {"poor": poor, "pipeline": pipeline}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--minutes", type=float, default=5, help="for each search (5)")
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/tuning.json)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands = Commands(Path(folder), args.minutes)
        results = {row: ROWS[row](commands) for row in args.rows}
    print(json.dumps(results, indent=1))
    print(f"Wrote {write_record('tuning', results, torch.device('cpu'), args.out)}")


if __name__ == "__main__":
    main()
