"""A training step of the product on one GPU: its gradients and its update, from random tokens."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any, get_args

import torch

from attnres_train.data.batch import Batch
from attnres_train.kernels.fast_paths import DEFAULT_FAST_PATHS, FastPath
from attnres_train.loading import load_config
from attnres_train.planning.memory import fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from benchmarks.speed.clock import measure

PEAK_FLOPS = 989e12  # an H100's, in bf16
LEARNING_RATE = 1e-5  # so low that the routing stays as even as at the start
PLAN_ERROR = 0.15  # of its estimate of the memory
_ONE_RANK = "parallel.pp=1 parallel.vpp=1 parallel.ep=1"
MODELS = {
    "48b": f"experiment=paper_48b {_ONE_RANK} train.global_batch=8",
    "436m": "experiment=paper_436m train.global_batch=8",
    "436m-gqa": "experiment=paper_436m model.attention=[gqa] model.last_attention=null model.kv_heads=4 "
    "train.seq_len=4096 train.micro_batch=4 train.global_batch=32",
}
REHEARSAL = (
    "model.layers=2 model.hidden=32 model.heads=4 model.head_dim=16 model.vocab_size=128 model.mlp_hidden=64 "
    "model.moe.experts=8 model.moe.top_k=2 model.moe.expert_hidden=16 model.mla.kv_rank=16 train.seq_len=16 "
    "train.micro_batch=1 train.global_batch=2 run.device=cpu"
)


def config_for(model: str, overrides: str, device: torch.device) -> Config:
    return load_config(f"{MODELS[model]} {overrides} {REHEARSAL if device.type == 'cpu' else ''}".split())


def most_experts_that_fit(model: str, device: torch.device, overrides: str) -> int:
    """By `attnres plan`'s estimate for Block AttnRes, with room for that estimate's error."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 80 * 2**30
    cluster, moe = Cluster(1, 1, int(memory / (1 + PLAN_ERROR)), 1, 1, 1), load_config(MODELS[model].split()).model.moe
    for experts in range(moe.experts, moe.top_k, -4):
        setup = Setup(load_config(f"{MODELS[model]} {overrides} model.moe.experts={experts}".split()), cluster)
        if fits(peak_memory(setup)[0], setup):
            return experts
    return moe.top_k


def tuned(device: torch.device) -> str:
    """The overrides that turn on every fast path."""
    return with_fast_paths(device, *get_args(FastPath))


def with_fast_paths(device: torch.device, *names: str) -> str:
    """The overrides that add these to a GPU's defaults. A rehearsal interprets the kernels, and has no graphs."""
    chosen = {*DEFAULT_FAST_PATHS["cuda"], *names}
    if device.type == "cuda":
        return f"train.fast_paths=[{','.join(sorted(chosen))}]"
    return f"train.fast_paths=[{','.join(sorted(chosen - {'cuda_graphs'}))}] residual.kernels=triton"


def time_step(device: torch.device, config: Config) -> dict[str, Any]:
    """Every run has the same weights and batches, so two forms of a step must give the same losses and norms."""
    losses: list[float] = []
    norms: list[float] = []
    batches = cycle([random_batch(config, seed) for seed in range(3)])  # a replayed graph must not keep its first
    with started_engine(config) as engine:

        def step() -> None:
            result = engine.compute_gradients(next(batches))
            engine.update(LEARNING_RATE, result.grad_norm, len(losses))
            losses.append(result.loss)
            norms.append(result.grad_norm)

        timing = measure(step, device, repeats=5 if device.type == "cuda" else 1)
    return with_throughput(timing, config) | {"losses": losses, "grad_norms": norms}


def with_throughput(result: dict[str, Any], config: Config) -> dict[str, Any]:
    speed = config.train.global_batch * config.train.seq_len / result["step_ms"] * 1e3
    mfu = speed * training_flops_per_token(config) / PEAK_FLOPS
    return {"tokens_per_second": round(speed), "mfu": round(mfu, 4), "micro_batch": config.train.micro_batch} | result


def random_batch(config: Config, seed: int = 0) -> Batch:
    shape = config.train.global_batch, config.train.seq_len + 1
    windows = torch.randint(config.model.vocab_size, shape, generator=torch.Generator().manual_seed(seed))
    return Batch(windows[:, :-1], windows[:, 1:], torch.zeros_like(windows[:, 1:], dtype=torch.bool))


@contextmanager
def started_engine(config: Config) -> Iterator[Engine]:
    with join_job([config]) as job:
        engine = Engine(config, *job.begin(config))
        generator = torch.Generator(engine.groups.device)
        for (
            buffer
        ) in engine.optimizer_shards:  # on the device: the product's own initialisation takes a minute on one rank
            for piece, shard in zip(buffer.pieces, buffer.shards(buffer.master), strict=True):
                generator.manual_seed(zlib.crc32(shard.name.encode()))  # a fast path may change their order
                shard.values.copy_(piece.logical.initializer(shard.values.normal_(generator=generator)))
        engine.runner.all_gather_params()
        yield engine


def step_of(engine: Engine) -> Callable[[], None]:
    batch = random_batch(engine.config)
    return lambda: engine.update(LEARNING_RATE, engine.compute_gradients(batch).grad_norm, 0)
