"""Which tensors cross each hop. Pure data: nothing here needs a process or a tensor."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile


@dataclass(frozen=True)
class Carried:
    """The state that later sublayers need at one depth. Every tensor in it is [tokens, hidden].

    A block never changes once it is finished, so a rank may keep it. A block that has left the state
    must not return to it.
    """

    blocks: tuple[int, ...] = ()
    live: int = 0


@dataclass(frozen=True)
class Stage:
    """A run of sublayers on one rank, and where its blocks come from."""

    index: int
    rank: int
    sublayers: range
    live: int  # how many still-changing tensors the hop into this stage brings
    received: tuple[int, ...]  # blocks that the hop brings
    cached: tuple[int, ...]  # blocks that an earlier stage left on this rank
    kept: tuple[int, ...] = ()  # blocks that a later stage on this rank will take from the cache
    # For each block of the hop out of this stage, the sublayers that the stage runs before it has that block.
    finished_after: tuple[int, ...] = ()
    relayed: int = 0  # how many of them the stage was given itself. They come first


@dataclass(frozen=True)
class Plan:
    """All stages of the pipeline, in order."""

    stages: tuple[Stage, ...]

    @property
    def ranks(self) -> int:
        return 1 + max(stage.rank for stage in self.stages)

    @property
    def cuts(self) -> list[int]:
        """The number of sublayers ahead of each hop."""
        return [stage.sublayers.start for stage in self.stages[1:]]

    @property
    def forward_tensors(self) -> list[int]:
        """Tensors that each hop sends for one microbatch. As many gradients come back."""
        return [
            0 if sender.rank == receiver.rank else len(receiver.received) + receiver.live
            for sender, receiver in pairwise(self.stages)
        ]

    @property
    def uncached_tensors(self) -> list[int]:
        """What `forward_tensors` would be without the block cache."""
        return [
            0 if sender.rank == receiver.rank else len(receiver.received + receiver.cached) + receiver.live
            for sender, receiver in pairwise(self.stages)
        ]

    def stages_on(self, rank: int) -> list[Stage]:
        return [stage for stage in self.stages if stage.rank == rank]


def make_plan(
    placement: Sequence[int],
    cuts: Sequence[int],
    sublayers: int,
    carried: Callable[[int], Carried],
    cache: bool = True,
) -> Plan:
    """Stage i runs on rank `placement[i]`. `carried(n)` describes the state after n sublayers."""
    bounds = [0, *cuts, sublayers]
    carried = functools.cache(carried)
    states = [Carried(), *map(carried, cuts), Carried()]
    held: dict[int, set[int]] = {rank: set() for rank in placement}
    stages = []
    for index, (rank, (start, stop)) in enumerate(zip(placement, pairwise(bounds), strict=True)):
        needed = states[index]
        received = tuple(block for block in needed.blocks if block not in held[rank])
        cached = tuple(block for block in needed.blocks if block in held[rank])
        stages.append(Stage(index, rank, range(start, stop), needed.live, received, cached))
        if cache:
            held[rank] = set(states[index + 1].blocks)

    wanted: dict[int, tuple[int, ...]] = {}
    for stage in reversed(stages):
        stages[stage.index] = replace(stage, kept=wanted.get(stage.rank, ()))
        wanted[stage.rank] = stage.cached

    for index, (sender, receiver) in enumerate(pairwise(stages.copy())):
        depths = [carried(depth).blocks for depth in range(sender.sublayers.start, sender.sublayers.stop + 1)]
        after = tuple(next(i for i, blocks in enumerate(depths) if block in blocks) for block in receiver.received)
        relayed = len(list(takewhile((sender.received + sender.cached).__contains__, receiver.received)))
        stages[index] = replace(sender, finished_after=after, relayed=relayed)
    return Plan(tuple(stages))
