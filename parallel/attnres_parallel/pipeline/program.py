"""A program is one rank's list of actions: its passes, with the sends and receives placed between them.

All programs are slices of one global order, in which a send and its receive are a single event. They
therefore cannot deadlock, even where every action blocks, as under NCCL while it connects two ranks or
while CUDA loads a kernel. The order comes from estimated times, and puts a receive ahead of the pass that
the receiver is expected to be running when the message leaves, so that the two overlap.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.plan import Plan

_TRAVEL = 0.25  # of a forward pass: what a message is taken to need. With none, receives would be posted just too late


class Message(NamedTuple):
    consumer: Compute
    sender: int
    receiver: int
    tensors: int


@dataclass(frozen=True, slots=True)
class Send:
    message: Message


@dataclass(frozen=True, slots=True)
class Receive:
    """Allocate the buffers and post the receive. The consumer waits for it."""

    message: Message


@dataclass(frozen=True, slots=True)
class Release:
    """Wait for a send, and let go of its tensors."""

    message: Message


Action = Compute | Send | Receive | Release
Duration = Callable[[Compute], float]


class ScheduleError(RuntimeError):
    """A schedule breaks a rule. This is a bug, never bad input."""


def consumer_of(compute: Compute, plan: Plan) -> Compute | None:
    """The pass of a neighbouring stage that takes this one's result."""
    if compute.kind is Pass.WEIGHTS:
        return None
    stage = compute.stage + (1 if compute.kind is Pass.FORWARD else -1)
    return Compute(compute.kind, stage, compute.microbatch) if 0 <= stage < len(plan.stages) else None


def prerequisite_of(compute: Compute, plan: Plan) -> Compute | None:
    kind, stage, microbatch = compute
    if kind is Pass.WEIGHTS:
        return Compute(Pass.BACKWARD, stage, microbatch)
    if kind is Pass.FORWARD:
        return Compute(kind, stage - 1, microbatch) if stage else None
    if stage == len(plan.stages) - 1:
        return Compute(Pass.FORWARD, stage, microbatch)
    return Compute(kind, stage + 1, microbatch)


def make_programs(plan: Plan, orders: Sequence[Sequence[Compute]], duration: Duration) -> list[list[Action]]:
    """One program a rank. A wrong `duration` costs overlap, never correctness, but it must be positive."""
    ends = _end_times(plan, orders, duration)
    tensors = plan.forward_tensors
    programs: list[list[Action]] = [[] for _ in orders]
    in_flight: dict[int, Message] = {}
    for compute in sorted(ends, key=lambda compute: (ends[compute], plan.stages[compute.stage].rank)):
        rank = plan.stages[compute.stage].rank
        programs[rank].append(compute)
        earlier = in_flight.pop(rank, None)
        consumer = consumer_of(compute, plan)
        if consumer and (receiver := plan.stages[consumer.stage].rank) != rank:
            in_flight[rank] = Message(consumer, rank, receiver, tensors[min(compute.stage, consumer.stage)])
            programs[rank].append(Send(in_flight[rank]))
            programs[receiver].append(Receive(in_flight[rank]))
        if earlier:
            programs[rank].append(Release(earlier))
    for rank, message in in_flight.items():
        programs[rank].append(Release(message))
    return programs


def _end_times(plan: Plan, orders: Sequence[Sequence[Compute]], duration: Duration) -> dict[Compute, float]:
    """When each pass is expected to end."""
    ends: dict[Compute, float] = {}
    queues, clocks = [deque(order) for order in orders], [0.0] * len(orders)
    travel = _TRAVEL * fmean(duration(Compute(Pass.FORWARD, stage.index, 0)) for stage in plan.stages)
    awake = list(range(len(orders)))
    while awake:
        rank = awake.pop()
        while queues[rank]:
            prerequisite = prerequisite_of(queues[rank][0], plan)
            if prerequisite and prerequisite not in ends:
                break
            compute = queues[rank].popleft()
            is_remote = prerequisite is not None and plan.stages[prerequisite.stage].rank != rank
            start = max(clocks[rank], ends[prerequisite] + travel * is_remote if prerequisite else 0.0)
            clocks[rank] = ends[compute] = start + duration(compute)
            if consumer := consumer_of(compute, plan):
                awake.append(plan.stages[consumer.stage].rank)
    if any(queues):
        raise ScheduleError(f"these passes wait for each other: {[queue[0] for queue in queues if queue]}")
    return ends
