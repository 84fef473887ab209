"""Times the pipeline over a throttled link, with the block cache on and off, beside PreNorm and `plan`'s simulation.

The two nodes are network namespaces, so this needs root and iproute2: python -m benchmarks.slow_link
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import torch

from attnres_train.config.compose import load_config
from attnres_train.config.schema import Config
from attnres_train.engine import Engine
from attnres_train.job import join_job
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.timing import step_seconds
from benchmarks.namespaces import ADDRESSES, LINK, throttle, two_nodes
from benchmarks.record import write_record
from benchmarks.speed.whole_step import random_batch

COMMON = "model.layers=8 residual.block_size=2 parallel.pp=2 parallel.vpp=4 train.micro_batch=4 run.device=cpu"
ARMS = {"prenorm": "residual=prenorm", "cached": "residual=block", "uncached": "parallel.block_cache=false"}
LINKS = {"free": 1e11, "20 MB/s": 20e6, "10 MB/s": 10e6}  # bytes a second, each way
PAYLOAD = 1448 / 1514  # of an Ethernet frame with TCP's timestamps
ROUNDS = 5
LIMIT_SECONDS = 540


def time_steps(out: Path | None) -> None:
    """On each node. The arms and links take turns, so that a busy moment of the machine falls on all alike."""
    configs = {arm: load_config([*COMMON.split(), words]) for arm, words in ARMS.items()}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with join_job(list(configs.values())) as job:
        engines = {arm: Engine(config, *job.begin(config)) for arm, config in configs.items()}
        batch, sent = random_batch(configs["cached"]), {}
        for arm, engine in engines.items():
            engine.initialise()
            sent[arm] = engine.compute_gradients(batch).pipeline_bytes
        for _, (link, speed), (arm, engine) in product(range(ROUNDS), LINKS.items(), engines.items()):
            throttle(speed)
            job.control.largest(0)
            started = time.perf_counter()
            engine.compute_gradients(batch)
            times[arm, link].append(time.perf_counter() - started)
        if job.control.rank == 0:
            report(configs, times, sent, out)


def report(
    configs: dict[str, Config], times: dict[tuple[str, str], list[float]], sent: dict[str, int], out: Path | None
) -> None:
    results: dict[str, dict[str, Any]] = {arm: {"sent_mib": sent[arm] / 2**20} for arm in ARMS}
    for arm, (link, speed) in product(ARMS, LINKS.items()):
        own = times[arm, link]
        simulated = simulate(configs[arm], statistics.median(times[arm, "free"]), speed)
        figures = {"seconds": statistics.median(own), "spread": max(own) - min(own), "simulated": simulated}
        results[arm][link] = {name: round(figure, 3) for name, figure in figures.items()}
        print(f"{arm}, {sent[arm] / 2**20:g} MiB a step, link {link}: {results[arm][link]}")
    print(f"Wrote {write_record('slow_link', results, torch.device('cpu'), out)}")


def simulate(config: Config, free_seconds: float, link: float) -> float:
    """Only the arithmetic's speed is fitted, and only to the same arm's step over the free link."""

    def seconds(flops: float, link: float) -> float:
        return step_seconds(Setup(config, Cluster(2, 1, 1e12, flops, link, link)))

    return seconds(1e9 * seconds(1e9, LINKS["free"]) / free_seconds, link * PAYLOAD)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/slow_link.json)")
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_node:
        time_steps(args.out)
        return 0
    settings = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    command = [sys.executable, "-m", "benchmarks.slow_link", "--on-node", *sys.argv[1:]]
    with two_nodes() as nodes:
        ranks = [
            subprocess.Popen(node.inside(command), env=os.environ | settings | {"RANK": str(i), "OMP_NUM_THREADS": "1"})
            for i, node in enumerate(nodes)
        ]
        return max(abs(rank.wait(LIMIT_SECONDS)) for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
