"""Plays programs forward in simulated time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnres_parallel.pipeline.check import blocking_order
from attnres_parallel.pipeline.orders import Compute
from attnres_parallel.pipeline.program import Action, Duration, Message, Release


class Span(NamedTuple):
    start: float
    end: float


@dataclass
class Timeline:
    passes: list[dict[Compute, Span]]  # for each rank
    messages: dict[Message, Span] = field(default_factory=dict)

    @property
    def end(self) -> float:
        return max(span.end for own in self.passes for span in own.values())

    @property
    def idle_fraction(self) -> float:
        busy = sum(span.end - span.start for own in self.passes for span in own.values())
        return 1 - busy / (self.end * len(self.passes))


def simulate(
    programs: Sequence[Sequence[Action]], duration: Duration, transfer: Callable[[Message], float]
) -> Timeline:
    """A message travels once both ends have posted it, behind earlier ones in the same direction.

    Posting takes no time. A rank waits only for a pass's input, and to release a send.
    """
    timeline, clocks = Timeline([{} for _ in programs]), [0.0] * len(programs)
    arrivals: dict[Compute, float] = defaultdict(float)
    link_free: dict[tuple[int, int], float] = defaultdict(float)
    for rank, event in blocking_order(programs):
        match event:
            case Compute():
                start = max(clocks[rank], arrivals[event])
                clocks[rank] = start + duration(event)
                timeline.passes[rank][event] = Span(start, clocks[rank])
            case Message(consumer, sender, receiver):
                start = max(clocks[sender], clocks[receiver], link_free[sender, receiver])
                arrivals[consumer] = link_free[sender, receiver] = start + transfer(event)
                timeline.messages[event] = Span(start, arrivals[consumer])
            case Release(message):
                clocks[rank] = max(clocks[rank], arrivals[message.consumer])
    return timeline
