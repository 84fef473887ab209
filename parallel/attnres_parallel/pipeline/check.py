"""Runs programs without processes, under rules at least as strict as NCCL's.

Messages have no tags, and every send and receive blocks until the peer posts its other half. Programs
that finish under these rules finish on any number of streams and communicators.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attnres_parallel.pipeline.orders import Compute
from attnres_parallel.pipeline.plan import Plan
from attnres_parallel.pipeline.program import (
    Action,
    Gather,
    Message,
    Receive,
    Reduce,
    Release,
    ScheduleError,
    Send,
    prerequisite_of,
)


class Post(NamedTuple):
    """A collective, or one tensor of a hop."""

    operation: str
    communicator: str
    ranks: tuple[int, ...]  # of a hop, its sender and its receiver


def check_posts(by_rank: Sequence[Sequence[Post]]) -> None:
    """Raises ScheduleError unless the ranks post in one order, also across communicators."""
    queues = [deque(posts) for posts in by_rank]
    awake = set(range(len(by_rank)))
    while awake:
        queue = queues[awake.pop()]
        if queue and all(queues[rank] and queues[rank][0] == queue[0] for rank in queue[0].ranks):
            awake.update(ranks := queue[0].ranks)
            for rank in ranks:
                queues[rank].popleft()
    if stuck := [f"rank {rank} in {queue[0]}" for rank, queue in enumerate(queues) if queue]:
        raise ScheduleError(f"the ranks post in different orders, and could wait for ever: {', '.join(stuck[:4])}")


def check_programs(plan: Plan, programs: Sequence[Sequence[Action]]) -> None:
    """Raises ScheduleError on a deadlock, a mismatched message, a missing input, or a buffer misused or never freed.

    All ranks of a pipeline stage run one program, and every collective stays among them. So they post their
    collectives in one order, also across communicators. `attnres verify` puts their real posts to `check_posts`.
    """
    for program in programs:
        _check_replica_exchanges(program)
    done: set[Compute] = set()
    delivered: set[Compute] = set()
    unreleased: set[Message] = set()
    for rank, event in blocking_order(programs):
        match event:
            case Compute():
                _check_pass(event, rank, plan, done, delivered)
            case Message(consumer):
                if (producer := prerequisite_of(consumer, plan)) not in done:
                    raise ScheduleError(f"{event} is sent before {producer} has run")
                delivered.add(consumer)
                unreleased.add(event)
            case Release(message):
                if message not in unreleased:
                    raise ScheduleError(f"rank {rank} releases {message}, which it has not sent")
                unreleased.remove(message)
    if delivered or unreleased:
        raise ScheduleError(f"buffers are never freed: {delivered or unreleased}")


def _check_replica_exchanges(program: Sequence[Action]) -> None:
    """No pass may read weights that a gather has yet to write, or add to gradients that are being reduced."""
    if not any(isinstance(action, Gather | Reduce) for action in program):
        return
    gathered: set[int] = set()
    reduced: set[int] = set()
    for action in program:
        match action:
            case Gather(stage) | Reduce(stage):
                started = gathered if isinstance(action, Gather) else reduced
                if stage in started:
                    raise ScheduleError(f"{action} is repeated while its buffers are in flight")
                started.add(stage)
            case Compute(_, stage, _) if stage not in gathered:
                raise ScheduleError(f"{action} runs before its weights are gathered")
            case Compute(_, stage, _) if stage in reduced:
                raise ScheduleError(f"{action} runs while its gradients are in flight")
    if gathered != reduced:
        raise ScheduleError(f"the gradients of stages {gathered - reduced} are never reduced")


def blocking_order(
    programs: Sequence[Sequence[Action]],
) -> Iterator[tuple[int, Compute | Message | Release | Gather | Reduce]]:
    """All ranks' actions, in an order in which they can happen. A send and its receive become one message."""
    queues = [deque(program) for program in programs]
    awake = list(range(len(programs)))
    while awake:
        rank = awake.pop()
        while queues[rank]:
            action = queues[rank][0]
            if isinstance(action, Send | Receive):
                peer = action.message.receiver if isinstance(action, Send) else action.message.sender
                if not _meets(action, queues[peer], rank):
                    break
                queues[peer].popleft()
                awake.append(peer)
                yield rank, action.message
            else:
                yield rank, action
            queues[rank].popleft()
    if any(queues):
        raise ScheduleError(f"deadlock at {[queue[0] for queue in queues if queue]}")


def _check_pass(compute: Compute, rank: int, plan: Plan, done: set[Compute], delivered: set[Compute]) -> None:
    if compute in done or plan.stages[compute.stage].rank != rank:
        raise ScheduleError(f"{compute} is repeated or misplaced on rank {rank}")
    prerequisite = prerequisite_of(compute, plan)
    if prerequisite and prerequisite not in done:
        raise ScheduleError(f"{compute} runs before {prerequisite}")
    if prerequisite and plan.stages[prerequisite.stage].rank != rank and compute not in delivered:
        raise ScheduleError(f"{compute} runs before its input is received")
    delivered.discard(compute)
    done.add(compute)


def _meets(action: Send | Receive, peer_queue: deque[Action], rank: int) -> bool:
    """Whether the peer is blocked in the opposite operation with this rank."""
    match action, peer_queue[0] if peer_queue else None:
        case Send(mine), Receive(theirs) if theirs.sender == rank:
            pass
        case Receive(mine), Send(theirs) if theirs.receiver == rank:
            pass
        case _:
            return False
    if mine != theirs:
        raise ScheduleError(f"{mine} would be matched with {theirs}")
    return True
