"""How signal and gradient flow through depth. It takes a forward pass of its own, so training is untouched."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.pipeline.executor import OnProgress
from attnres_parallel.pipeline.state import DepthState
from attnres_train.data.batch import Batch
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import AuxOutputs
from attnres_train.residual.scheme import Connection
from attnres_train.training.engine import Engine
from attnres_train.training.stats import StepStats

# (a quantity, a read) -> its value in each microbatch. Every rank sees equally many tokens in each.
Samples = dict[tuple[str, int], list[Tensor]]


def gradient_norms(engine: Engine) -> list[float]:
    """Of each sublayer's parameters, with those of its read. Call it before the update; only rank 0 gets them."""
    model = engine.config.model
    squares = defaultdict(list)
    for owned in engine.optimizer_shards:
        for shard in owned.shards(owned.owned_gradients):
            squares[".".join(shard.name.split(".")[:3])].append(shard.values.square().sum())
    own = {name: torch.stack(parts).sum().item() for name, parts in squares.items()}
    everyone = engine.groups.control.gather_on_first_rank(own)
    return [sum(rank.get(model.read_name(i), 0.0) for rank in everyone) ** 0.5 for i in range(model.sublayers)]


def diagnose(engine: Engine, batch: Batch) -> tuple[dict[str, Any], float | None]:
    """The figures by depth, which only rank 0 gets, and the largest attention logit."""
    samples: Samples = defaultdict(list)
    microbatches = engine.split(batch)
    stats = engine.new_stats(microbatches)
    engine.run_forward(partial(_probe_stage, engine, microbatches, samples, stats), len(microbatches))
    largest_logit = stats.reduce_logits()

    own = {key: torch.stack(values).mean(0).cpu() for key, values in samples.items()}
    gathered: Samples = defaultdict(list)
    for rank in engine.groups.control.gather_on_first_rank(own):
        for key, value in rank.items():
            gathered[key].append(value)
    if not gathered:
        return {}, largest_logit

    def by_read(quantity: str, count: int) -> list[Any]:
        return [torch.stack(gathered.get((quantity, i), [torch.empty(0)])).mean(0).tolist() for i in range(count)]

    scheme, sublayers = engine.pipeline.scheme, engine.config.model.sublayers
    coefficients = by_read("coefficients", sublayers + 1)
    figures = {
        "input_rms": [square**0.5 for square in by_read("input", sublayers + 1)],
        "output_rms": [square**0.5 for square in by_read("output", sublayers)],
        "mixing": scheme.mixing(coefficients),
        "depth_weights": coefficients if scheme.attends else None,
        "entropy": by_read("entropy", sublayers + 1) if scheme.attends else None,
    }
    return figures, largest_logit


def _probe_stage(
    engine: Engine,
    microbatches: list[Microbatch],
    samples: Samples,
    stats: StepStats,
    index: int,
    microbatch: int,
    state: DepthState,
    _: OnProgress,
) -> tuple[DepthState, None]:
    """A stage's forward pass, read by read, through the scheme's definition."""
    stage = engine.stage(index)
    scheme = stage.scheme
    batch = microbatches[microbatch]
    aux = AuxOutputs(wants_logits=True)

    def connect(state: DepthState, read: int) -> Connection:
        hidden_states, _, coefficients = connection = scheme.connect(state, read)
        samples["input", read].append(hidden_states.float().square().mean())
        if coefficients is not None:
            samples["coefficients", read].append(coefficients.float().mean(0))
            if scheme.attends:  # sigmoid weights do not sum to one
                shares = coefficients / coefficients.sum(1, True)
                samples["entropy", read].append(torch.special.entr(shares).sum(1).mean())
        return connection

    def run(sublayer: int, hidden_states: Tensor) -> Tensor:
        output: Tensor = stage.sublayer(sublayer)(hidden_states, batch.sequences, aux)
        samples["output", sublayer].append(output.float().square().mean())
        return output

    state = stage.run(state, batch.tokens[:, 0], partial(scheme.advance_by, connect, run=run))
    if stage.head:
        connect(state, scheme.sublayers)
    stats.add(aux)
    return state, None
