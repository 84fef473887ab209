"""Compare runs, and say whether each residual scheme beats PreNorm.

It prints a verdict for each scheme and size, and writes one HTML page with
final losses, the best of each sweep, curves, diagnostics by depth and, with
three model sizes or more, a scaling fit. Runs of one seed are compared in
pairs. It needs no checkpoint or GPU, and the runs may still be training.

examples:
  attnres report runs/prenorm runs/block --out reports/first
  attnres report runs --out reports/all

In the manual: docs/monitoring.md
"""

import argparse
import sys
from pathlib import Path

from attnres_parallel.runtime.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of them")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where index.html, report.json and the PNGs go"
    )
    parser.add_argument(
        "--predict",
        type=float,
        action="append",
        default=[],
        metavar="FLOPS",
        help="predict the loss at these training FLOPs; may be repeated (default: 10 and 100 times the largest run's)",
    )


def run(args: argparse.Namespace) -> None:
    from attnres_train.report.comparison import compare
    from attnres_train.report.output import write_report
    from attnres_train.report.runs import load_runs

    for flops in args.predict:
        require(1 <= flops <= 1e40, f"--predict {flops:g} must be a number of FLOPs, from 1 to 1e40.")
    comparison = compare(load_runs(args.runs), args.predict)
    page = write_report(comparison, args.out)
    for note in comparison.notes:
        print(f"Note: {note}", file=sys.stderr)
    for verdict in comparison.verdicts:
        print(verdict.sentence)
    print(f"Wrote {page}")
