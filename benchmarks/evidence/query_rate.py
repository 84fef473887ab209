"""Judges the queries' default rate on a text: python -m benchmarks.evidence.query_rate 'data.paths=[PREFIX]'

At each size it tunes PreNorm's rate. It then trains PreNorm and Block on paired seeds, at that rate, at a third of
it and at three times it. Block is not tuned. The same command again resumes.
"""

import argparse
import json
import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

import attnres_train
from attnres_train.monitor.run_folder import read_status
from attnres_train.report.estimates import difference_of
from attnres_train.report.runs import load_runs
from attnres_train.study.agenda import TUNING_SEED
from benchmarks.record import write_record

SETTINGS = Path(__file__).with_name("small.yaml")
WIDTHS, DEPTHS, SEEDS = (32, 64), (4, 8), (0, 1, 2)
FACTORS = {"best": 1, "a third": 1 / 3, "three times": 3}


class Size:
    """The runs of one width and depth."""

    def __init__(self, width: int, layers: int, overrides: Sequence[str], work: Path) -> None:
        self.name = f"{width} x {layers}"
        self._folder = work / f"width{width}-layers{layers}"
        shape = f"model.hidden={width} model.heads={width // 16} model.mlp_hidden={2 * width} model.layers={layers}"
        self._words = [*shape.split(), *overrides]
        self._first_lr = 0.512 / width

    def loss(self, scheme: str, lr: float, seed: int) -> float:
        folder = self._folder / f"{scheme}-lr{lr:g}-seed{seed}"
        if read_status(folder).get("state") != "finished":
            words = [f"residual={scheme}", f"optim.lr={lr:g}", f"run.seed={seed}", f"run.dir={json.dumps(str(folder))}"]
            attnres_train.train(SETTINGS, *self._words, *words)
        (run,) = load_runs([folder])
        return run.final("val_loss") or math.inf

    def tuned(self) -> dict[float, float]:
        """Returns PreNorm's loss by rate. The grid grows until its best rate has a worse one on both sides."""
        losses: dict[float, float] = {}
        best = self._first_lr
        while lacking := [lr for lr in (best, best / 2, best * 2) if lr not in losses]:
            losses[lacking[0]] = self.loss("prenorm", lacking[0], TUNING_SEED)
            best = min(losses, key=losses.__getitem__)
        return dict(sorted(losses.items()))

    def compared(self, lr: float) -> dict[str, Any]:
        losses = {scheme: {str(seed): self.loss(scheme, lr, seed) for seed in SEEDS} for scheme in ("prenorm", "block")}
        return {"lr": lr, **losses, **vars(difference_of(losses["block"], losses["prenorm"]))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence.query_rate", description=__doc__)
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="for every run, over small.yaml")
    parser.add_argument("--work", type=Path, default=Path("runs/query-rate"), help="for the runs")
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/query_rate.json)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sizes = [Size(width, layers, args.overrides, args.work) for width, layers in product(WIDTHS, DEPTHS)]
    results: dict[str, Any] = {size.name: {"tuning": size.tuned()} for size in sizes}
    for (label, factor), size in product(FACTORS.items(), sizes):
        grid = results[size.name]["tuning"]
        results[size.name][label] = size.compared(float(f"{factor * min(grid, key=grid.get):.3g}"))
        path = write_record("query_rate", results, torch.device("cpu"), args.out)
    print(f"{json.dumps(results, indent=1)}\nWrote {path}")


if __name__ == "__main__":
    main()
