"""Plays programs forward in simulated time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnres_parallel.pipeline.check import blocking_order
from attnres_parallel.pipeline.orders import Compute
from attnres_parallel.pipeline.program import Action, Gather, Message, Reduce, Release

Play = Callable[[Compute | Gather | Reduce, float], float]  # from an action's start, its end


class TimeSpan(NamedTuple):
    """A stretch of simulated time, in seconds."""

    start: float
    end: float


@dataclass
class Timeline:
    """When each pass ran and each message travelled."""

    passes: list[dict[Compute, TimeSpan]]  # for each rank
    messages: dict[Message, TimeSpan] = field(default_factory=dict)

    @property
    def end(self) -> float:
        return max(span.end for rank_passes in self.passes for span in rank_passes.values())

    @property
    def idle_fraction(self) -> float:
        busy = sum(span.end - span.start for rank_passes in self.passes for span in rank_passes.values())
        return 1 - busy / (self.end * len(self.passes))


def simulate(programs: Sequence[Sequence[Action]], play: Play, transfer: Callable[[Message], float]) -> Timeline:
    """`transfer` is the time of one tensor. It travels once both ends have posted it, behind earlier ones.

    Posting takes no time. A rank waits only for a pass's input, and to release a send.
    """
    timeline = Timeline([{} for _ in programs])
    clocks = [0.0] * len(programs)
    latest: dict[int, TimeSpan] = {}  # each rank's pass
    needed: dict[Compute, float] = defaultdict(float)  # when it has what it starts with
    arrivals: dict[Compute, float] = defaultdict(float)
    link_free: dict[tuple[int, int], float] = defaultdict(float)
    for rank, event in blocking_order(programs):
        match event:
            case Compute():
                start = max(clocks[rank], needed[event])
                clocks[rank] = max(play(event, start), arrivals[event])
                latest[rank] = timeline.passes[rank][event] = TimeSpan(start, clocks[rank])
            case Message(consumer, sender, receiver, tensors, early, late):
                start, end = latest[sender]
                posted = [start + share * (end - start) for share in early] + [clocks[sender]] * (tensors - len(early))
                at = max(clocks[receiver], link_free[sender, receiver])
                seconds = transfer(event)
                ends = []
                for time in posted:
                    ends.append(at := max(at, time) + seconds)
                needed[consumer] = ends[-late - 1] if late < tensors else 0.0
                arrivals[consumer] = link_free[sender, receiver] = at
                timeline.messages[event] = TimeSpan(ends[0] - seconds, at)
            case Release(message):
                clocks[rank] = max(clocks[rank], arrivals[message.consumer])
            case Gather() | Reduce():
                clocks[rank] = play(event, clocks[rank])
    return timeline
