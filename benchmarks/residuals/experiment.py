"""The steps of the comparison: the corpus, a learning rate tuned on PreNorm, the compared runs, the report."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from attnres_train.config.compose import load_config
from benchmarks.residuals.corpus import write_corpus
from benchmarks.residuals.thin import copy_thinned, read_rows

SETTINGS = Path(__file__).with_name("experiment.yaml")
LEARNING_RATES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032)
TUNING_SEED = 100  # none of those that are compared, or PreNorm's best luck would count
SEEDS = (0, 1, 2)
LONGER = 1.25  # the paper's claim: PreNorm needs this many times the tokens
TUNING, COMPARED = "residuals-tuning", "residuals"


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
        runs = {f"lr{rate}": f"residual=prenorm run.seed={TUNING_SEED} optim.lr={rate}" for rate in LEARNING_RATES}
        self._train(TUNING, runs)
        losses = [read_rows(self.out / TUNING / name / "metrics.jsonl")[-1]["val_loss"] for name in runs]
        return LEARNING_RATES[losses.index(min(losses))]

    def compare(self, rate: float) -> None:
        longer = round(LONGER * load_config(self.overrides, name=str(SETTINGS)).train.steps)
        arms = {"prenorm-longer": f"residual=prenorm train.steps={longer}"}
        arms |= {name: f"residual={name}" for name in ("full", "block", "prenorm")}  # the slowest first
        runs = {
            f"{name}-seed{seed}": f"{words} run.seed={seed} optim.lr={rate}"
            for seed in SEEDS
            for name, words in arms.items()
        }
        self._train(COMPARED, runs)

    def report(self) -> None:
        _attnres("report", self.out / COMPARED, "--out", self.work / "report")

    def _train(self, group: str, runs: Mapping[str, str]) -> None:
        """Each run is a sweep of its own, side by side: so small a model leaves the GPU idle most of the time."""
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
