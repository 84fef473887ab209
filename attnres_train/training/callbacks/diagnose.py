"""How signal and gradient flow through depth. It takes a forward pass of its own, so training is untouched."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.pipeline.executor import OnProgress
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.data.batch import Batch
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.stage import Microbatch
from attnres_train.monitor.monitor import Monitor
from attnres_train.residual.scheme import Connection
from attnres_train.training.callbacks.base import Part, TrainerCallback, is_multiple
from attnres_train.training.engine import Engine
from attnres_train.training.period import Period
from attnres_train.training.step import Step

# (a quantity, a read) -> its value in each microbatch. Every rank sees equally many tokens in each.
Samples = dict[tuple[str, int], list[Tensor]]


class Diagnose(TrainerCallback):
    """Measures and reports the flow through depth."""

    def __init__(self, period: Period, monitor: Monitor | None) -> None:
        self._period = period
        self._monitor = monitor
        self._gradient_norms: list[float] | None = None  # of the present step, if it is due

    @contextmanager
    def around(self, part: Part, step: Step) -> Iterator[None]:
        if part == "update":
            every = self._period.config.diagnostics.every
            is_due = every and (step.is_planned_end or (is_multiple(step.number, every) and not step.stop_reason))
            self._gradient_norms = gradient_norms(self._period.engine) if is_due else None
        yield

    def after_step(self, step: Step) -> None:
        if self._gradient_norms is None:
            return
        self._period.use_long_timeout()
        figures, largest_logit = diagnose(self._period.engine, step.loaded.batch)
        if largest_logit is not None:
            step.metrics.setdefault("max_attention_logit", largest_logit)
        if figures.get("entropy"):
            step.metrics["depth_entropy"] = statistics.fmean(figures["entropy"])
        if self._monitor:
            self._monitor.report_depth({"step": step.number, "gradient_norm": self._gradient_norms} | figures)
        step.has_news = True


def gradient_norms(engine: Engine) -> list[float]:
    """Gives rank 0 the norm of each sublayer's gradient, with that of its read. Call it before the update."""
    model = engine.config.model
    squares = defaultdict(list)
    for owned in engine.optimizer_shards:
        for shard in owned.shards(owned.owned_gradients):
            squares[".".join(shard.name.split(".")[:3])].append(shard.values.square().sum())
    local = {name: torch.stack(parts).sum().item() for name, parts in squares.items()}
    everyone = engine.groups.control.gather_on_first_rank(local)
    return [sum(rank.get(model.read_name(i), 0.0) for rank in everyone) ** 0.5 for i in range(model.sublayers)]


def diagnose(engine: Engine, batch: Batch) -> tuple[dict[str, Any], float | None]:
    """Returns the figures by depth, which only rank 0 gets, and the largest attention logit."""
    samples: Samples = defaultdict(list)
    microbatches = engine.objective(batch).microbatches
    largest = torch.full((), -torch.inf, device=engine.groups.device)
    engine.run_forward(partial(_probe_stage, engine, microbatches, samples, largest), len(microbatches))
    all_reduce(largest, engine.groups.world, dist.ReduceOp.MAX)
    largest_logit = None if largest == -torch.inf else largest.item()

    local = {key: torch.stack(values).mean(0).cpu() for key, values in samples.items()}
    gathered: Samples = defaultdict(list)
    for rank in engine.groups.control.gather_on_first_rank(local):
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
    largest_logit: Tensor,
    index: int,
    microbatch: int,
    state: DepthState,
    _: OnProgress,
) -> tuple[DepthState, None]:
    """Runs a stage's forward pass, read by read, through the scheme's definition."""
    stage = engine.model.stage(index)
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
    for sublayer, logits in aux.reports.items():
        if isinstance(sublayer, SoftmaxAttention):
            largest_logit.clamp_(min=logits.max())
    return state, None
