"""Compare runs in one HTML page.

The page has final losses, the best of each sweep, curves, diagnostics by depth
and, with three model sizes or more, a scaling fit. Runs that differ only in
their seed are averaged. It needs no checkpoint or GPU, and the runs may still
be training.

examples:
  attnres report runs/prenorm runs/block --out reports/first
  attnres report runs --out reports/all

In the manual: docs/monitoring.md
"""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of them")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where index.html, report.json and the PNGs go"
    )


def run(args: argparse.Namespace) -> None:
    from attnres_train.report.comparison import compare
    from attnres_train.report.output import write_report
    from attnres_train.report.runs import load_runs

    comparison = compare(load_runs(args.runs))
    page = write_report(comparison, args.out)
    for note in comparison.notes:
        print(f"Note: {note}", file=sys.stderr)
    print(f"Wrote {page}")
