"""Counts the steps in which each rule for the biases evens a skewed router's load: python -m benchmarks.balancing

The weights stand still, so only the biases act. Every step has new random tokens.
"""

import argparse
import json
from pathlib import Path

import torch

from attnres_train.loading import load_config
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job, join_job
from attnres_train.verify.one_process import draw_batch
from benchmarks.record import write_record

EVEN = 0.25  # the load counts as even once every expert is within this share of the mean
RULES = ("model.moe.balancing=quantile", "model.moe.bias_rate=0.001", "model.moe.bias_rate=0.01")
MODEL = (
    "model.layers=1 model.hidden=32 model.heads=2 model.head_dim=8 model.vocab_size=512 model.moe.dense_layers=0 "
    "model.moe.experts=32 model.moe.top_k=4 model.moe.expert_hidden=8 model.moe.shared_experts=0 residual=prenorm "
    "train.seq_len=16 train.global_batch=128 train.micro_batch=128 optim=adamw run.device=cpu"
)


def loads_until_even(job: Job, config: Config, most_steps: int) -> list[tuple[float, float]]:
    """Returns the smallest and the largest load of each step, up to the first that is even."""
    engine = Engine(config, *job.begin(config))
    engine.initialise()
    generator = torch.Generator().manual_seed(0)
    weights = {shard.name: shard.values for shard in engine.shards(with_copies=True)}
    # A direction that all tokens share, as in a trained model, gives each expert an offset of its own.
    weights["weight/embedding"] += config.model.init_std * torch.randn(config.model.hidden, generator=generator)
    weights["weight/layers.0.mlp.router"] /= config.model.init_std * config.model.hidden**0.5  # logits of size one
    engine.runner.all_gather_params()
    loads = []
    for step in range(most_steps):
        result = engine.compute_gradients(draw_batch(config, generator))
        loads.append((result.metrics["expert_load_min"], result.metrics["expert_load_max"]))
        if is_even(loads[-1]):
            break
        engine.update(0.0, result.grad_norm, step)
    return loads


def is_even(loads: tuple[float, float]) -> bool:
    return all(abs(load - 1) <= EVEN for load in loads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="the most that a rule gets")
    parser.add_argument("--out", type=Path, help="by default runs/benchmarks/balancing.json")
    args = parser.parse_args()
    configs = {rule: load_config(f"{MODEL} {rule}".split()) for rule in RULES}
    figures = {}
    with join_job(list(configs.values())) as job:
        for rule, config in configs.items():
            loads = loads_until_even(job, config, args.steps)
            updates = len(loads) - 1 if is_even(loads[-1]) else None
            figures[rule] = {"updates": updates, "first_loads": loads[:8], "last_loads": loads[-1]}
            print(rule, json.dumps(figures[rule]), flush=True)
    write_record("balancing", {"keys": MODEL, "even_within": EVEN, "rules": figures}, torch.device("cpu"), args.out)


if __name__ == "__main__":
    main()
