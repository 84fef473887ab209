"""Times each parallel dimension over a throttled link, beside `plan`'s simulation: python -m benchmarks.slow_link

The two nodes are network namespaces, so this needs root and iproute2.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from attnres_train.training.job import join_job
from benchmarks.namespaces import ADDRESSES, LINK, two_nodes
from benchmarks.record import write_record
from benchmarks.slow_link import duplex
from benchmarks.slow_link.rows import DIMENSIONS, block_cache, config_for, exposure

ROWS = (*DIMENSIONS, "cache")
_SECONDS_A_ROUND = 180


def on_node(args: argparse.Namespace) -> None:
    results = {}
    with join_job([config_for("")]) as job, patch("torch.distributed.all_to_all_single", duplex.all_to_all_single):
        for row in args.rows:
            keys = " ".join(args.set)
            results[row] = (
                block_cache(job, keys, args.rounds) if row == "cache" else exposure(job, row, keys, args.rounds)
            )
            if job.control.rank == 0:
                print(*(f"{row}, {arm}: {figures}" for arm, figures in results[row].items()), sep="\n", flush=True)
                path = write_record("slow_link", results, torch.device("cpu"), args.out)
        if job.control.rank == 0:
            print(f"Wrote {path}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument(
        "--rounds", type=int, default=5, help="in each of which every arm takes a step on each link (5)"
    )
    parser.add_argument(
        "--set", nargs="+", default=(), metavar="KEY=VALUE", help="for every arm, such as another shape"
    )
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/slow_link.json)")
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(ROWS)}")
    if args.rounds < 1:
        parser.error(f"--rounds {args.rounds} must be at least 1")
    if args.on_node:
        on_node(args)
        return 0
    settings = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    settings |= {"LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.slow_link", "--on-node", *sys.argv[1:]]
    with two_nodes() as nodes:
        ranks = [
            subprocess.Popen(node.inside(command), env=os.environ | settings | {"RANK": str(i)})
            for i, node in enumerate(nodes)
        ]
        return max(abs(rank.wait(_SECONDS_A_ROUND * (args.rounds + 1) * len(args.rows))) for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
