"""The benchmark's rows. Arms and links take turns, so that a busy moment of the machine falls on all alike."""

import statistics
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from attnres_train.loading import load_config
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.timing import step_seconds
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job
from benchmarks.namespaces import LINK, throttle
from benchmarks.speed.whole_step import LEARNING_RATE, random_batch

# Wide, since the free link's own copying would otherwise pass for hidden time.
WIDE = (
    "model.hidden=1024 model.heads=8 model.kv_heads=2 model.head_dim=128 model.mlp_hidden=1024 model.moe.experts=0 "
    "residual.block_size=2 train.seq_len=512 train.micro_batch=2"
)
DIMENSIONS = {
    "dp": "model.layers=4 train.global_batch=8",
    "dp1": "model.layers=4 train.global_batch=4",  # one microbatch a rank, as in a job on a thousand GPUs
    "ep": "model.layers=2 train.global_batch=16 parallel.ep=2 model.moe.experts=8 model.moe.top_k=2 "
    "model.moe.expert_hidden=512 model.moe.dense_layers=0",
    "tp": "model.layers=2 train.global_batch=8 parallel.tp=2 model.mlp_hidden=4096",
    "cp": "model.layers=2 train.global_batch=4 parallel.cp=2 train.seq_len=2048 train.micro_batch=1",
    "pp": "model.layers=4 train.global_batch=8 parallel.pp=2 parallel.vpp=2 train.micro_batch=1",
}
LINK_SHARE = 0.3  # of the free step's time, that a step's bytes need on the throttled link

NARROW = "model.layers=8 residual.block_size=2 parallel.pp=2 parallel.vpp=4 train.micro_batch=4"
CACHE_ARMS = {"prenorm": "residual=prenorm", "cached": "residual=block", "uncached": "parallel.block_cache=false"}
FREE = 1e11  # bytes a second, each way
CACHE_LINKS = {"free": FREE, "20 MB/s": 20e6, "10 MB/s": 10e6}
PAYLOAD = 1448 / 1514  # of an Ethernet frame with TCP's timestamps

Row = dict[str, dict[str, Any]]


class Step(NamedTuple):
    seconds: float
    asleep: float  # the mean of the ranks' main threads
    sent: float  # bytes, by the busier rank


def config_for(keys: str) -> Config:
    return load_config(f"optim=adamw run.device=cpu {keys}".split())


def exposure(job: Job, dimension: str, keys: str, rounds: int) -> Row:
    """The exposed share is how much a step grows on the throttled link, over the time that its bytes need there."""
    arms = {"overlap": "", "blocking": "parallel.overlap=false"}
    engines = _engines(job, {arm: f"{WIDE} {DIMENSIONS[dimension]} {keys} {own}" for arm, own in arms.items()})
    throttle(FREE)
    sample = job.control.from_rank(0, _take_step(job, engines["overlap"]))
    link_seconds = LINK_SHARE * sample.seconds
    speed = sample.sent / PAYLOAD / link_seconds
    steps, row = _take_turns(job, engines, {"free": FREE, "slow": speed}, rounds), {}
    for arm, engine in engines.items():
        free, slow = steps[arm, "free"], steps[arm, "slow"]
        growth = [[(b[i] - a[i]) / link_seconds for a, b in zip(free, slow, strict=True)] for i in range(2)]
        figures = {
            "sent_mb": sample.sent / 1e6,
            "link_seconds": link_seconds,
            "free_seconds": _median(free),
            "slow_seconds": _median(slow),
            "simulated_seconds": _simulate(engine.config, _median(free), speed),
            "exposed_by_time": statistics.median(growth[0]),
            "exposed_by_sleep": statistics.median(growth[1]),
            "spread_by_time": max(growth[0]) - min(growth[0]),
            "spread_by_sleep": max(growth[1]) - min(growth[1]),
        }
        row[arm] = {name: round(figure, 3) for name, figure in figures.items()}
    return row


def block_cache(job: Job, keys: str, rounds: int) -> Row:
    engines = _engines(job, {arm: f"{NARROW} {keys} {own}" for arm, own in CACHE_ARMS.items()})
    steps, row = _take_turns(job, engines, CACHE_LINKS, rounds), {}
    for (arm, engine), (link, speed) in product(engines.items(), CACHE_LINKS.items()):
        seconds = [step.seconds for step in steps[arm, link]]
        figures = {
            "seconds": statistics.median(seconds),
            "spread": max(seconds) - min(seconds),
            "simulated_seconds": _simulate(engine.config, _median(steps[arm, "free"]), speed),
        }
        row[f"{arm}, {link}"] = {name: round(figure, 3) for name, figure in figures.items()}
    return row


def _engines(job: Job, arms: dict[str, str]) -> dict[str, Engine]:
    throttle(FREE)
    engines = {}
    for arm, config in zip(arms, map(config_for, arms.values()), strict=True):
        engine = engines[arm] = Engine(config, *job.begin(config))
        engine.initialise()
        for shard in engine.shards(with_copies=True):
            if shard.name == "weight/embedding":  # so that tokens differ, and the routing is as even as in a real run
                shard.values.mul_(100)
        engine.runner.all_gather_params()
        _take_step(job, engine)
    return engines


def _take_turns(
    job: Job, engines: dict[str, Engine], links: dict[str, float], rounds: int
) -> dict[tuple[str, str], list[Step]]:
    steps = defaultdict(list)
    for _, (arm, engine), (link, speed) in product(range(rounds), engines.items(), links.items()):
        throttle(speed)
        steps[arm, link].append(_take_step(job, engine))
    return steps


def _take_step(job: Job, engine: Engine) -> Step:
    """With its update, so that each step has one gathering of the weights."""
    batch = engine.own_rows(random_batch(engine.config))
    job.control.largest(0)
    before = _readings()
    engine.update(LEARNING_RATE, engine.compute_gradients(batch).grad_norm, 0)
    own = [after - earlier for earlier, after in zip(before, _readings(), strict=True)]
    seconds, asleep, sent = zip(*job.control.from_rank(0, job.control.gather_on_first_rank(own)), strict=True)
    return Step(max(seconds), statistics.fmean(asleep), max(sent))


def _readings() -> Step:
    """A thread sleeps when it neither runs nor waits for a core."""
    running, waiting, _ = map(int, Path("/proc/thread-self/schedstat").read_text().split())
    now = time.perf_counter()
    return Step(
        now, now - (running + waiting) / 1e9, int(Path(f"/sys/class/net/{LINK}/statistics/tx_bytes").read_text())
    )


def _median(steps: list[Step]) -> float:
    return statistics.median(step.seconds for step in steps)


def _simulate(config: Config, free_seconds: float, link: float) -> float:
    """Only the arithmetic's speed is fitted, and only to the same arm's step over the free link."""

    def seconds(flops: float, link: float) -> float:
        return step_seconds(Setup(config, Cluster(2, 1, 1e12, flops, link, link)))

    return seconds(1e9 * seconds(1e9, FREE) / free_seconds, link * PAYLOAD)
