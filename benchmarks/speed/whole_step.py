"""A training step of the product on one GPU: its gradients and its update, from random tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from attnres_train.config.compose import load_config
from attnres_train.config.schema import Config
from attnres_train.data.batch import Batch
from attnres_train.engine import Engine
from attnres_train.job import join_job
from attnres_train.model.cost import training_flops_per_token
from attnres_train.planning.memory import fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from benchmarks.speed.clock import measure

PEAK_FLOPS = 989e12  # an H100's, in bf16
LEARNING_RATE = 1e-5  # so low that the routing stays as even as at the start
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


def most_experts_that_fit(model: str, device: torch.device) -> int:
    """By `attnres plan`'s estimate for Block AttnRes."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 80 * 2**30
    cluster, moe = Cluster(1, 1, memory, 1, 1, 1), load_config(MODELS[model].split()).model.moe
    for experts in range(moe.experts, moe.top_k, -4):
        setup = Setup(load_config([*MODELS[model].split(), f"model.moe.experts={experts}"]), cluster)
        if fits(peak_memory(setup)[0], setup):
            return experts
    return moe.top_k


def time_step(device: torch.device, config: Config) -> dict[str, Any]:
    with training_step(config) as step:
        return with_throughput(measure(step, device, repeats=5), config)


def with_throughput(result: dict[str, Any], config: Config) -> dict[str, Any]:
    speed = config.train.global_batch * config.train.seq_len / result["step_ms"] * 1e3
    mfu = speed * training_flops_per_token(config) / PEAK_FLOPS
    return {"tokens_per_second": round(speed), "mfu": round(mfu, 4), "micro_batch": config.train.micro_batch} | result


def random_batch(config: Config) -> Batch:
    shape = config.train.global_batch, config.train.seq_len + 1
    windows = torch.randint(config.model.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return Batch(windows[:, :-1], windows[:, 1:], torch.zeros_like(windows[:, 1:], dtype=torch.bool))


@contextmanager
def training_step(config: Config) -> Iterator[Callable[[], None]]:
    with join_job([config]) as job:
        engine = Engine(config, *job.begin(config))
        for arena in engine.arenas:  # on the device: the product's own initialisation takes a minute on one rank
            for piece, shard in zip(arena.pieces, arena.shards(arena.master), strict=True):
                shard.values.copy_(piece.logical.draw(torch.randn_like(shard.values)))
        engine.optimizer.publish()
        yield step_of(engine)


def step_of(engine: Engine) -> Callable[[], None]:
    batch = random_batch(engine.config)
    return lambda: engine.update(LEARNING_RATE, engine.compute_gradients(batch).grad_norm, 0)
