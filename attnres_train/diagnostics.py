"""How signal and gradient flow through depth. It takes a forward pass of its own, so training is untouched."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.pipeline.executor import Progress
from attnres_parallel.pipeline.state import DepthState
from attnres_train.data.batch import Batch
from attnres_train.engine import Engine
from attnres_train.model.stage import DecoderStage, Microbatch
from attnres_train.model.sublayer import Notes
from attnres_train.model.tally import Tally

# (a quantity, a read) -> its value in each microbatch. Every rank sees equally many tokens in each.
Samples = dict[tuple[str, int], list[Tensor]]


def gradient_norms(engine: Engine) -> list[float]:
    """Of each sublayer's parameters, with those of its read. Call it before the update; only rank 0 gets them."""
    model, squares = engine.config.model, defaultdict(list)
    for arena in engine.arenas:
        for shard in arena.shards(arena.owned_gradients):
            squares[".".join(shard.name.split(".")[:3])].append(shard.values.square().sum())
    own = {name: torch.stack(parts).sum().item() for name, parts in squares.items()}
    everyone = engine.groups.control.gather_on_first_rank(own)
    return [sum(rank.get(model.read_name(i), 0.0) for rank in everyone) ** 0.5 for i in range(model.sublayers)]


def diagnose(engine: Engine, batch: Batch) -> tuple[dict[str, Any], float | None]:
    """The figures by depth, which only rank 0 gets, and the largest attention logit."""
    samples: Samples = defaultdict(list)
    microbatches, tally = engine.split(batch), engine.new_tally()
    engine.run_forward(partial(_probe_stage, engine, microbatches, samples, tally))
    largest_logit = tally.reduce_logits()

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
    tally: Tally,
    index: int,
    microbatch: int,
    state: DepthState,
    _: Progress,
) -> tuple[DepthState, None]:
    """A stage's forward pass, read by read, through the scheme's definition."""
    stage: DecoderStage = engine.stage(index)
    scheme, batch, notes = stage.scheme, microbatches[microbatch], Notes(wants_logits=True)
    if stage.embedding:
        state = scheme.start(stage.embedding(batch.tokens))
    for read in scheme.reads:
        rows, write, coefficients = scheme.connect(state, read)
        samples["input", read].append(rows.float().square().mean())
        if coefficients is not None:
            samples["coefficients", read].append(coefficients.float().mean(0))
            if scheme.attends:  # sigmoid weights do not sum to one
                samples["entropy", read].append(
                    torch.special.entr(coefficients / coefficients.sum(1, True)).sum(1).mean()
                )
        if read < scheme.sublayers:
            output = stage.sublayers[str(read)](
                scheme.normalise(rows, scheme.weight(read, "norm")), batch.sequences, notes
            )
            samples["output", read].append(output.float().square().mean())
            state = write(output)
    tally.add(notes, None)
    return state, None
