"""Trains PreNorm, Block and Full AttnRes alike, and compares them: python -m benchmarks.residuals

It goes through the product's own commands. The same command again resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attnres_train.config.compose import load_config
from benchmarks.residuals.corpus import write_corpus
from benchmarks.residuals.thin import copy_thinned

SETTINGS = Path(__file__).with_name("experiment.yaml")
WORK = Path("runs/residuals")
LEARNING_RATES = (0.002, 0.004, 0.008, 0.016)
TUNING_SEED = 100  # none of those that are compared, or PreNorm's best luck would count
SEEDS = (0, 1, 2)
LONGER = 1.25  # the paper's claim: PreNorm needs this many times the tokens


def attnres(*words: object) -> None:
    command = [sys.executable, "-m", "attnres_train", *map(str, words)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def train(sweeps: Sequence[str], jobs: int) -> None:
    data = [f"data.paths=[{WORK}/data/train]", f"data.val_paths=[{WORK}/data/validation]"]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda words: attnres("train", "--multirun", "-cn", SETTINGS, *data, *words.split()), sweeps))


def prepare() -> None:
    prefixes = [WORK / "data" / name for name in ("train", "validation")]
    if not all(prefix.with_suffix(".idx").exists() for prefix in prefixes):
        prefixes[0].parent.mkdir(parents=True, exist_ok=True)
        write_corpus(*(prefix.with_suffix(".jsonl") for prefix in prefixes))
        for prefix in prefixes:
            attnres("prepare", prefix.with_suffix(".jsonl"), "--out", prefix)


def tuned_learning_rate(jobs: int) -> float:
    def final_loss(rate: float) -> float:
        return float(json.loads((WORK / f"tuning/lr{rate}/metrics.jsonl").read_text().splitlines()[-1])["val_loss"])

    common = f"residual=prenorm run.seed={TUNING_SEED}"
    train([f"{common} optim.lr={rate} run.dir={WORK}/tuning/lr{rate}" for rate in LEARNING_RATES], jobs)
    return min(LEARNING_RATES, key=final_loss)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.residuals", description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, help="runs that train at once, each on one thread")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/residuals"), help="for the thinned runs")
    args = parser.parse_args()
    prepare()
    rate, steps = tuned_learning_rate(args.jobs), load_config(name=str(SETTINGS)).train.steps
    arms = {name: f"residual={name}" for name in ("full", "block", "prenorm")}  # the slowest first
    arms["prenorm-longer"] = f"residual=prenorm train.steps={round(LONGER * steps)}"
    train(
        [
            f"{words} optim.lr={rate} run.seed={seed} run.dir={WORK}/compared/{name}-seed{seed}"
            for seed in SEEDS
            for name, words in arms.items()
        ],
        args.jobs,
    )
    for run in (WORK / "compared").iterdir():
        copy_thinned(run, args.out / run.name)
    for run in (WORK / "tuning").iterdir():
        copy_thinned(run, args.out.with_name(f"{args.out.name}-tuning") / run.name)
    attnres("report", args.out, "--out", WORK / "report")


if __name__ == "__main__":
    main()
