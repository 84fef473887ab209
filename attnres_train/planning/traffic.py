"""Tensors of [tokens, hidden] that the residual path moves through a GPU's memory, with the fused kernels.

A test compares this with the kernels' launches. Schemes without such kernels move more, and count as PreNorm.
"""

from typing import NamedTuple

from attnres_train.residual.scheme import Scheme


class Traffic(NamedTuple):
    """The number of tensors that each pass reads or writes."""

    forward: int
    backward: int


def residual_traffic(scheme: Scheme, sublayers: range, is_last: bool, by_layer: bool) -> Traffic:
    """Counts one stage and microbatch."""
    segments = scheme.segments(sublayers, by_layer) + [range(scheme.sublayers, scheme.sublayers + 1)] * is_last
    parts = [_two_phases(scheme, segment) if scheme.is_two_phase else _one_stream(segment) for segment in segments]
    return Traffic(sum(part.forward for part in parts), sum(part.backward for part in parts))


def _one_stream(segment: range) -> Traffic:
    return Traffic(4 * len(segment) + 1, 4 * len(segment) + 2)  # at a segment's ends, add and norm are apart


def _two_phases(scheme: Scheme, segment: range) -> Traffic:
    carried = scheme.carried(segment.start)
    reads = len(segment)
    blocks = len(carried.blocks)
    merged = reads - 1 + carried.live  # reads that have a partial sum
    added = max(0, merged - 1)  # and those at which it has two terms
    closing_add = 3 * (merged > 0 and scheme.carried(segment.start + 1).live > 0)
    # Backward reads the blocks twice, and adds to their gradients. Over 16 of them take one more pass.
    return Traffic(
        forward=blocks + 3 * reads + merged + 2 * added + closing_add,
        backward=(4 + (blocks > 16)) * blocks + 4 * reads + 3 * merged,
    )
