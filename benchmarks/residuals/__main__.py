"""Trains PreNorm, Block and Full AttnRes alike on one GPU, and compares them: python -m benchmarks.residuals

It goes through the product's own commands. The same command again resumes.
"""

import argparse
from pathlib import Path

from benchmarks.residuals.experiment import Experiment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.residuals", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, over experiment.yaml")
    parser.add_argument("--jobs", type=int, default=12, help="runs that share the GPU; each needs a core and 4 GiB")
    parser.add_argument("--lr", type=float, help="skip the tuning, and take this rate")
    parser.add_argument("--work", type=Path, default=Path("runs/residuals"), help="for the data and the whole runs")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="for the thinned runs")
    args = parser.parse_args()
    experiment = Experiment(args.overrides, args.jobs, args.work, args.out)
    experiment.prepare()
    experiment.compare(args.lr or experiment.tune())
    experiment.report()


if __name__ == "__main__":
    main()
