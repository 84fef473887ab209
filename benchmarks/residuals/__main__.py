"""Trains PreNorm, Block and Full AttnRes alike, and compares them: python -m benchmarks.residuals

It goes through the product's own commands. The same command again resumes.
"""

import argparse
from pathlib import Path

from benchmarks.residuals.experiment import Experiment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.residuals", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, over experiment.yaml")
    parser.add_argument("--jobs", type=int, default=2, help="runs that train at once; each needs a core")
    parser.add_argument("--lr", type=float, help="take this learning rate, without tuning it")
    parser.add_argument("--work", type=Path, default=Path("runs/residuals"), help="for the data and the whole runs")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="for the thinned runs")
    args = parser.parse_args()
    experiment = Experiment(args.overrides, args.jobs, args.work, args.out)
    experiment.prepare()
    rate = args.lr or experiment.tune()
    experiment.compare(rate)
    experiment.compare_slow_queries(rate, experiment.tune_queries(rate))
    experiment.report()


if __name__ == "__main__":
    main()
