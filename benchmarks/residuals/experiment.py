"""The steps of the comparison: the corpus, the tuning of each rate, the compared runs, the report."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from attnres_train.loading import load_config
from benchmarks.residuals.corpus import write_corpus
from benchmarks.residuals.thin import copy_thinned, read_rows

SETTINGS = Path(__file__).with_name("experiment.yaml")
LEARNING_RATES = (0.004, 0.008, 0.016, 0.032)
QUERY_MULTIPLIERS = (0.03, 0.2)
TUNING_SEED = 100  # none of those that are compared, or the tuned arm's best luck would count
SEEDS = (0, 1, 2)
LONGER = 1.25  # the paper's claim: PreNorm needs this many times the tokens
TUNING, COMPARED = "residuals-tuning", "residuals"
_MULTIPLIER = "residual.query_lr_multiplier"


@dataclass(frozen=True)
class Experiment:
    overrides: Sequence[str]
    jobs: int
    work: Path
    out: Path

    def prepare(self) -> None:
        prefixes = [self.work / "data" / name for name in ("train", "validation")]
        if all(prefix.with_suffix(".idx").exists() for prefix in prefixes):
            return
        prefixes[0].parent.mkdir(parents=True, exist_ok=True)
        write_corpus(*(prefix.with_suffix(".jsonl") for prefix in prefixes))
        for prefix in prefixes:
            _attnres("prepare", prefix.with_suffix(".jsonl"), "--out", prefix)

    def tune(self) -> float:
        return self._best("lr", "residual=prenorm optim.lr", LEARNING_RATES)

    def compare(self, rate: float) -> None:
        longer = round(LONGER * load_config(self.overrides, name=str(SETTINGS)).train.steps)
        arms = {"prenorm-longer": f"residual=prenorm train.steps={longer}"}
        self._train_seeds(arms | {name: f"residual={name}" for name in ("full", "block", "prenorm")}, rate)

    def tune_queries(self, rate: float) -> float:
        return self._best("queries", f"residual=block optim.lr={rate} {_MULTIPLIER}", QUERY_MULTIPLIERS)

    def compare_slow_queries(self, rate: float, multiplier: float) -> None:
        self._train_seeds({"block-slow-queries": f"residual=block {_MULTIPLIER}={multiplier}"}, rate)

    def report(self) -> None:
        _attnres("report", self.out / COMPARED, "--out", self.work / "report")

    def _best(self, name: str, words_up_to_key: str, values: Sequence[float]) -> float:
        runs = {f"{name}{value}": f"run.seed={TUNING_SEED} {words_up_to_key}={value}" for value in values}
        self._train(TUNING, runs)
        losses = [read_rows(self.out / TUNING / run / "metrics.jsonl")[-1]["val_loss"] for run in runs]
        return values[losses.index(min(losses))]

    def _train_seeds(self, arms: Mapping[str, str], rate: float) -> None:
        runs = {
            f"{name}-seed{seed}": f"{arms[name]} run.seed={seed} optim.lr={rate}" for seed in SEEDS for name in arms
        }
        self._train(COMPARED, runs)

    def _train(self, group: str, runs: Mapping[str, str]) -> None:
        """Each run is a sweep of its own, side by side: so small a model cannot keep two cores busy, or a GPU."""
        data = [f"data.paths=[{self.work}/data/train]", f"data.val_paths=[{self.work}/data/validation]"]

        def train(name: str) -> None:
            folder = self.work / group / name
            words = [*self.overrides, *data, *runs[name].split(), f"run.dir={folder}"]
            _attnres("train", "--multirun", "--config-name", SETTINGS, *words)
            copy_thinned(folder, self.out / group / name)

        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(train, runs))


def _attnres(*words: object) -> None:
    command = [sys.executable, "-m", "attnres_train", *map(str, words)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
