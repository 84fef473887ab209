"""The order in which each rank computes, for each schedule. `program.py` adds the messages."""

from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from attnres_parallel.runtime.layout import Schedule


class Pass(Enum):
    """The kinds of work that a stage does on a microbatch."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"  # the weight gradients that a split backward pass put off


class Compute(NamedTuple):
    """One pass of one stage over one microbatch."""

    kind: Pass
    stage: int
    microbatch: int


def training_order(
    schedule: Schedule, rank: int, ranks: int, chunks: int, microbatches: int, recomputes: bool = False
) -> list[Compute]:
    if schedule == "zbv":
        order = _zero_bubble_v(rank, ranks, microbatches)
        return _with_prompt_weight_passes(order) if recomputes else order
    return _one_forward_one_backward(rank, ranks, chunks, microbatches, schedule == "interleaved")


def with_late_weight_passes(order: list[Compute]) -> list[Compute]:
    """Each backward pass gets a weight pass, after the forward pass that follows it if there is one.

    That forward pass then has weight gradients to run under its collectives.
    """
    late = order.copy() if any(compute.kind is Pass.WEIGHTS for compute in order) else _with_prompt_weight_passes(order)
    for place in reversed(range(len(late) - 1)):
        if late[place].kind is Pass.WEIGHTS and late[place + 1].kind is Pass.FORWARD:
            late[place : place + 2] = late[place + 1], late[place]
    return late


def evaluation_order(stages: list[int], microbatches: int) -> list[Compute]:
    """Forward passes of a rank's stages, as a wave: a microbatch leaves the rank's cache soon after it enters."""
    passes = [Compute(Pass.FORWARD, stage, microbatch) for stage in stages for microbatch in range(microbatches)]
    # A rank has len(stages) passes for each microbatch, so microbatches enter that many slots apart.
    return sorted(passes, key=lambda compute: compute.stage + compute.microbatch * len(stages))


def _one_forward_one_backward(rank: int, ranks: int, chunks: int, microbatches: int, runs_ahead: bool) -> list[Compute]:
    """Plain 1F1B waits for every message. With twice the warm-up, each has a whole pass in which to arrive."""
    # A round with fewer microbatches than ranks could deadlock, so the remainder is spread over the rounds.
    count = max(1, microbatches // ranks)
    rounds = [range(*ends) for ends in pairwise(i * microbatches // count for i in range(count + 1))]
    stages = range(rank, ranks * chunks, ranks)
    forwards = [Compute(Pass.FORWARD, stage, m) for round_ in rounds for stage in stages for m in round_]
    backwards = [Compute(Pass.BACKWARD, stage, m) for round_ in rounds for stage in stages[::-1] for m in round_]

    downstream = ranks - 1 - rank
    warmup = (1 + runs_ahead) * downstream + (chunks - 1) * max(map(len, rounds))
    steady = [compute for pair in zip(forwards[warmup:], backwards, strict=False) for compute in pair]
    return forwards[:warmup] + steady + backwards[len(steady) // 2 :]


def _zero_bubble_v(rank: int, ranks: int, microbatches: int) -> list[Compute]:
    """ZB-V, from Qi et al., "Pipeline Parallelism with Controllable Memory"."""
    down = rank
    up = 2 * ranks - 1 - rank  # this rank's stage on each arm of the V
    (f_down, b_down, w_down), (f_up, b_up, w_up) = ([(kind, stage) for kind in Pass] for stage in (down, up))
    # The pattern needs a full pipeline. Passes of microbatches that do not exist are dropped below.
    full = max(microbatches, 2 * ranks - 1)
    pattern = (
        [f_down] * (2 * (ranks - rank) - 1)
        + [f_up, f_down] * rank
        + [f_up, b_up, w_up] * (ranks - rank)
        + [f_down, b_down, w_down, f_up, b_up, w_up] * (full - ranks)
        + [b_down, b_up] * rank
        + [b_down, w_down] * (ranks - rank)
        + [w_up, w_down] * rank
    )
    upcoming = {slot: iter(range(microbatches)) for slot in set(pattern)}
    return [Compute(*slot, m) for slot in pattern if (m := next(upcoming[slot], None)) is not None]


def _with_prompt_weight_passes(order: list[Compute]) -> list[Compute]:
    """A waiting weight pass pins what recomputation has just rebuilt. This frees it, for a bubble at the end."""
    prompt = []
    for compute in order:
        if compute.kind is Pass.BACKWARD:
            prompt += [compute, compute._replace(kind=Pass.WEIGHTS)]
        elif compute.kind is Pass.FORWARD:
            prompt.append(compute)
    return prompt
