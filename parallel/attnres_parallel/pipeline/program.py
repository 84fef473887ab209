"""A program is one rank's list of actions: its passes, with the collectives placed between them.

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
from attnres_parallel.pipeline.plan import Plan, Stage

_TRAVEL = 0.25  # of a forward pass: what a message is taken to need. With none, receives would be posted just too late


class Message(NamedTuple):
    """The tensors that one pass sends to a pass on another rank."""

    consumer: Compute
    sender: int
    receiver: int
    tensors: int
    # Forward, the first tensors leave during the sender's pass, when these shares of it are done.
    early: tuple[float, ...] = ()
    late: int = 0  # backward, the last tensors are gradients that the receiver only adds to its own, after its pass


@dataclass(frozen=True, slots=True)
class Send:
    """Post the message's p2p sends."""

    message: Message


@dataclass(frozen=True, slots=True)
class Receive:
    """Allocate the buffers and post the receive. The consumer waits for it."""

    message: Message


@dataclass(frozen=True, slots=True)
class Release:
    """Wait for a send, and let go of its tensors."""

    message: Message


@dataclass(frozen=True, slots=True)
class Gather:
    """Start to gather the stage's new weights, and clear its gradients meanwhile. Its first pass awaits each bucket."""

    stage: int


@dataclass(frozen=True, slots=True)
class Reduce:
    """Start to reduce those of the stage's buckets that have not left during its last pass."""

    stage: int


Action = Compute | Send | Receive | Release | Gather | Reduce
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


def make_programs(
    plan: Plan, orders: Sequence[Sequence[Compute]], duration: Duration, overlaps: bool = True
) -> list[list[Action]]:
    """Returns one program for each rank.

    A wrong `duration` costs overlap, never correctness, but it must be positive.
    """
    ends = end_times(plan, orders, duration)
    tensors = plan.forward_tensors
    programs: list[list[Action]] = [[] for _ in orders]
    in_flight: dict[int, Message] = {}
    for compute in sorted(ends, key=lambda compute: (ends[compute], plan.stages[compute.stage].rank)):
        rank = plan.stages[compute.stage].rank
        programs[rank].append(compute)
        earlier = None if compute.kind is Pass.WEIGHTS else in_flight.pop(rank, None)  # that pass may be nearly empty
        consumer = consumer_of(compute, plan)
        if consumer and (receiver := plan.stages[consumer.stage].rank) != rank:
            upstream = plan.stages[min(compute.stage, consumer.stage)]
            message = Message(consumer, rank, receiver, tensors[upstream.index])
            in_flight[rank] = _spread_out(message, upstream) if overlaps else message
            programs[rank].append(Send(in_flight[rank]))
            programs[receiver].append(Receive(in_flight[rank]))
        if earlier:
            programs[rank].append(Release(earlier))
    for rank, message in in_flight.items():
        programs[rank].append(Release(message))
    return programs


def with_replica_exchanges(program: Sequence[Action], overlaps: bool) -> list[Action]:
    """Adds the gathers in the order of use, and each stage's reduction after its last pass."""
    passes = {action: place for place, action in enumerate(program) if isinstance(action, Compute)}
    last_places = {compute.stage: place for compute, place in passes.items()}
    actions = list(program)
    for stage, place in sorted(last_places.items(), key=lambda item: -item[1]):
        actions.insert(place + 1 if overlaps else len(program), Reduce(stage))
    return [*map(Gather, last_places), *actions]


def _spread_out(message: Message, upstream: Stage) -> Message:
    """Posting a tensor during the pass keeps the global order, since only that pass lies between there and `Send`."""
    if message.consumer.kind is Pass.BACKWARD:
        return message._replace(late=upstream.relayed)
    length = len(upstream.sublayers)
    return message._replace(early=tuple(after / length for after in upstream.finished_after if after < length))


def end_times(plan: Plan, orders: Sequence[Sequence[Compute]], duration: Duration) -> dict[Compute, float]:
    """When each pass is expected to end."""
    ends: dict[Compute, float] = {}
    queues = [deque(order) for order in orders]
    clocks = [0.0] * len(orders)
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
