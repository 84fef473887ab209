"""The step that one process takes, recorded for a layout to be compared with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.layout import Layout, ParallelConfig
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.model.moe.router import Router
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine, StepResult

ONE_PROCESS = Layout(ParallelConfig(), world=1)
LR = 0.05  # large, so that an update stands well clear of the weights' rounding
EARLIER_UPDATES = 2  # they move the depth queries off zero, and give every tensor optimizer state
_TIE = 2e-6  # router scores this close could swap under another order of summation
_REDRAWS = 50

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Expected:
    """One process's state and results around a step."""

    initial: Tensors
    before: Tensors
    batch: Batch
    result: StepResult
    gradients: Tensors
    after: Tensors


def record(config: Config, alone: Groups) -> Expected:
    """The whole batch as one microbatch, without recomputation and without fast paths."""
    train = replace(config.train, micro_batch=config.train.global_batch, recompute="none", fast_paths=())
    engine = Engine(replace(config, parallel=ONE_PROCESS.config, train=train), ONE_PROCESS, alone)
    engine.initialise()
    initial = _copy(engine.shards(with_copies=False))
    generator = torch.Generator().manual_seed(config.run.seed)
    for updates in range(EARLIER_UPDATES):
        engine.update(LR, engine.compute_gradients(draw_batch(config, generator)).grad_norm, updates)
    for shard in engine.shards(with_copies=False):
        if shard.name.startswith("muon_momentum/"):
            # An expert with few tokens has momentum of low rank, in whose null space Muon magnifies rounding.
            noise = torch.randn(shard.values.shape, generator=generator).to(shard.values.device)
            shard.values.add_(noise * shard.values.square().mean().sqrt().clamp(min=1e-4))

    before = _copy(engine.shards(with_copies=False))
    batch = _draw_without_ties(engine, generator)
    result = engine.compute_gradients(batch)
    gradients = _copy(gradient_shards(engine))
    engine.update(LR, result.grad_norm, EARLIER_UPDATES)
    return Expected(initial, before, batch, result, gradients, _copy(engine.shards(with_copies=False)))


def gradient_shards(engine: Engine) -> list[Shard]:
    return [shard for owned in engine.optimizer_shards for shard in owned.shards(owned.owned_gradients)]


def _copy(shards: Iterable[Shard]) -> Tensors:
    return {shard.name: shard.values.to("cpu", copy=True) for shard in shards}


def draw_batch(config: Config, generator: torch.Generator) -> Batch:
    """Sequences differ in how many tokens they score, which a mean of means would get wrong."""
    rows, length = config.train.global_batch, config.train.seq_len
    windows = torch.randint(config.model.vocab_size, (rows, length + 1), generator=generator)
    scored = torch.randint(1, length + 1, (rows, 1), generator=generator)
    labels = windows[:, 1:].masked_fill(torch.arange(length) >= scored, UNSCORED)
    return Batch(windows[:, :-1], labels, starts=torch.rand(rows, length, generator=generator) < 0.2)


def _draw_without_ties(engine: Engine, generator: torch.Generator) -> Batch:
    """A token that changed expert would fail a correct layout, so sequences with near ties are drawn again."""
    batch = draw_batch(engine.config, generator)
    tied = torch.zeros(len(batch.tokens), dtype=torch.bool)

    def find_ties(router: Router, inputs: tuple[Tensor, int], _: Any) -> None:
        moe = router.config
        logits = router.logits(inputs[0]).detach()
        scores = logits.sigmoid() if moe.score == "sigmoid" else logits.softmax(-1)
        steered = scores + router.bias
        is_tied = _is_tied(scores, moe.top_k)
        if moe.top_groups < moe.groups:
            merits = steered.unflatten(-1, (moe.groups, -1)).topk(2).values.sum(-1)
            is_tied |= _is_tied(merits, moe.top_groups)
            is_left_out = merits < merits.topk(moe.top_groups).values[:, -1:]
            steered = steered.masked_fill(is_left_out.repeat_interleave(moe.experts // moe.groups, -1), -torch.inf)
        tied.logical_or_((is_tied | _is_tied(steered, moe.top_k)).reshape(-1, len(tied)).any(0).cpu())

    routers = [module for module in engine.model.stages.modules() if isinstance(module, Router)]
    hooks = [router.register_forward_hook(find_ties) for router in routers]
    for _ in range(_REDRAWS):
        tied.zero_()
        # Only training runs the layers of multi-token prediction.
        (engine.compute_gradients if engine.config.model.mtp_layers else engine.evaluate)(batch)
        if not tied.any():
            break
        fresh = draw_batch(engine.config, generator)
        batch = Batch(*(new.where(tied.unsqueeze(1), old) for old, new in zip(batch, fresh, strict=True)))
    for hook in hooks:
        hook.remove()
    return batch


def _is_tied(scores: Tensor, chosen: int) -> Tensor:
    """For each row, whether the last that is chosen is nearly level with the first that is not."""
    return (-scores.sort(descending=True).values[:, chosen - 1 : chosen + 1].diff() < _TIE).any(-1)
