"""A very small model whose sizes all differ, and ways to look inside an engine by global name."""

import json
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from attnres_train.checkpoint.storage import Manifest
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.loading import load_config
from attnres_train.model.moe.router import Router
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from attnres_train.verify.one_process import gradient_shards

SMALL = (
    "model.layers=3 model.hidden=32 model.head_dim=10 model.mlp_hidden=56 model.moe.expert_hidden=24 "
    "model.qk_norm=true model.moe.route_scale=2.5 model.moe.balance_weight=0.03 model.init_std=0.1 "
    "model.norm_eps=1e-3 "
    "residual.block_size=3 train.seq_len=16 train.global_batch=4 train.micro_batch=1 "
    "run.device=cpu wandb.mode=disabled"
)
HYBRID = "model.attention=[kda,mla,gqa] model.mla.kv_rank=12 model.mla.shared_key_dim=6"
# Every part of Kimi K3. The activation's bounds are low enough to bend these small values.
K3 = (
    "model=tiny_k3 model.attention=[kda,mla] model.last_attention=null model.mla.kv_rank=12 model.mla.shared_key_dim=6 "
    "model.mla.q_rank=20 model.moe.latent_dim=16 model.situ_beta=0.7 model.situ_linear_beta=1.1"
)
K3_METHODS = "model.moe.balancing=quantile optim.muon_per_head=true optim.qk_clip=0.5"
OTHER_SCHEMES = [
    *(f"residual={name}" for name in ("denseformer", "mhc", "rezero", "layerscale", "highway")),
    *(f"residual=full_{name}" for name in ("input_query", "static", "sigmoid", "no_key_norm")),
    *(f"residual=block_{name}" for name in ("multihead", "no_key_norm")),
    "residual.name=full residual.window=2 residual.logit_scale=0.5 residual.query_lr_multiplier=3",
    "residual.block_size=2 residual.window=1 residual.query=none residual.heads=2 residual.logit_scale=2",
]


@cache
def small_config(overrides=""):
    return load_config(f"{SMALL} {overrides}".split())


@contextmanager
def engine_for(config):
    """Inside a rank."""
    with join_job([config]) as job:
        engine = Engine(config, *job.begin(config))
        engine.initialise()
        yield engine


def noise(name, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def perturb(engine):
    """Moves queries off zero, gains off one and biases off zero, the same way in any layout."""
    for shard in engine.shards(with_copies=True):
        is_constant = len(shard.full_shape) == 1 or shard.name.endswith(("_projection", "highway_gate"))
        if is_constant and shard.name.startswith(("weight/", "buffer/")):
            change = noise(shard.name, shard.full_shape)[shard.box].to(shard.values.device)
            shard.values.add_(change, alpha=0.05 if "router" in shard.name else 0.2)
    engine.runner.all_gather_params()


def random_batch(config, seed=0, scored=None):
    """`scored` is the number of scored tokens in each sequence."""
    rows, length = config.train.global_batch, config.train.seq_len
    windows = torch.randint(config.model.vocab_size, (rows, length + 1), generator=torch.Generator().manual_seed(seed))
    counts = torch.tensor(scored or [length] * rows).unsqueeze(1)
    labels = windows[:, 1:].masked_fill(torch.arange(length) >= counts, UNSCORED)
    return Batch(windows[:, :-1], labels, starts=windows[:, :-1] % 6 == 0)


own_rows = Engine.own_rows


def assemble(engine, shards):
    """Whole tensors by name, on every rank. A hole in one stays NaN."""
    control, whole = engine.groups.control, {}
    for own in control.gather_on_first_rank(
        [shard._replace(values=shard.values.to("cpu", copy=True)) for shard in shards]
    ):
        for shard in own:
            whole.setdefault(shard.name, torch.full(shard.full_shape, torch.nan))[shard.box] = shard.values
    return control.from_rank(0, whole)


def routers_of(engine):
    return [module for module in engine.model.stages.modules() if isinstance(module, Router)]


def state_of(engine):
    return assemble(engine, engine.shards(with_copies=False))


def gradients_of(engine):
    return assemble(engine, gradient_shards(engine))


def step_of(config, batch, moved=True):
    """Inside a rank: the state, and what one pass over `batch` makes of it."""
    with engine_for(config) as engine:
        if moved:
            perturb(engine)
        return state_of(engine), engine.compute_gradients(own_rows(engine, batch)), gradients_of(engine)


def assert_close(found, expected, tolerance):
    """By each tensor's relative L2 error."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        error, size = (found[name].double() - wanted).norm(), wanted.double().norm()
        assert error <= tolerance * size, f"{name}: {error / size:.1e}"


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(run_dir):
    return rows_in(Path(run_dir) / "metrics.jsonl")


def status_of(run_dir):
    return json.loads((Path(run_dir) / "status.json").read_text())


def last_chunks(run_dir, step=6):
    """They hold a checksum of every tensor of that checkpoint."""
    return Manifest.read(run_dir / "checkpoints" / f"step_{step:08d}").chunks
