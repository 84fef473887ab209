"""Launches phase 1's unpadded kernels, the fast path `unpadded_read`. The functions are those of `padded`.

Shapes: T tokens, D width, N sources in a group, S reads.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from attnres_train.kernels.fused import unpadded_kernels
from attnres_train.kernels.fused.group import GROUP, Group, Reads, bits, pointers
from attnres_train.kernels.fused.inputs import ALIGNMENT

READS = 8  # of one launch; backward holds two rows for each in registers


class Tile(NamedTuple):
    """How a token is spread over a program. Fixed, not tuned by timing, since it sets the order of summation."""

    # A program has the fewest warps that leave a thread at most this many of a row's columns. More of them
    # make the reductions cheaper, but put more tokens in flight, whose second pass then misses the cache.
    columns: int = 20
    registers: int = 120  # that a thread fills with float32 slabs
    prefetch: bool = True


TILE = Tile()
QUERY_TILES = {
    torch.bfloat16: {"TILE": 128, "TOKENS": 64, "num_warps": 4, "num_stages": 3},
    torch.float32: {"TILE": 128, "TOKENS": 16, "num_warps": 4, "num_stages": 3},  # unrolled, without tensor cores
}
_QUERY_PROGRAMS = 528  # four on each of an H100's multiprocessors
_MOST_WARPS = 8  # with more, a thread could have only 128 registers
_MOST_SLAB_COLUMNS = 32


def forward(group: Group, queries: Tensor, earlier: Reads | None, reads: Reads, eps: float) -> None:
    T, S, N = group.logit.shape
    earlier_mixes, earlier_lse = (tuple(earlier.mixes), earlier.lse) if earlier else (None, None)
    unpadded_kernels.unpadded_forward[(T,)](
        pointers(group.sources), queries, earlier_mixes, earlier_lse, tuple(reads.mixes), reads.lse,
        group.logit, group.rstd, T, N, eps, **_constants(queries, S),
    )  # fmt: skip


def backward_share(group: Group, dmixes: Sequence[Tensor | None], lse: Tensor, share: Tensor) -> None:
    T, S, N = group.logit.shape
    first = group.sources[0]
    unpadded_kernels.unpadded_backward_share[(T,)](
        pointers(group.sources), _or_zeros(dmixes, first), lse, group.logit, share, T, N, **_constants(first, S)
    )


def backward(
    group: Group,
    queries: Tensor,
    lse: Tensor,
    dmixes: Sequence[Tensor | None],
    dlse: Tensor,
    dlaters: Sequence[Tensor | None],
    dsources: Sequence[Tensor],
    ddots: Tensor,
) -> None:
    T, S, N = group.logit.shape
    first = group.sources[0]
    unpadded_kernels.unpadded_backward[(T,)](
        pointers(group.sources), queries, _or_zeros(dmixes, first), pointers(dlaters, first), bits(dlaters),
        dlse, lse, group.logit, group.rstd, pointers(dsources), ddots,
        T, N, DSOURCE_SLABS=_constants(first, 2 * S)["SLABS"], **_constants(first, S),
    )  # fmt: skip


def query_gradient(groups: Sequence[Group], ddots: Tensor) -> Tensor:
    T, S, N = groups[0].logit.shape
    D = groups[0].sources[0].shape[1]
    tile = QUERY_TILES[ddots.dtype]
    tiles = triton.cdiv(D, tile["TILE"])
    splits = max(1, min(_QUERY_PROGRAMS // (tiles * N), triton.cdiv(T, tile["TOKENS"])))
    sums = ddots.new_empty(len(ddots), splits, S, D)
    for group, own_ddots, own_sums in zip(groups, ddots.split(GROUP), sums.split(GROUP), strict=True):
        unpadded_kernels.unpadded_query_gradient[(tiles, splits, len(group.sources))](
            pointers(group.sources), own_ddots, own_sums, T, S, D, **tile
        )
    return sums.sum((0, 1))


def _or_zeros(dmixes: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """In training every mix has a gradient, so the kernels spend no mask on them."""
    return tuple(torch.zeros_like(like) if dmix is None else dmix for dmix in dmixes)


def _constants(rows: Tensor, held_rows: int) -> dict[str, Any]:
    return _constants_for(TILE, rows.shape[1], rows.dtype, rows.device, held_rows)


@cache
def _constants_for(tile: Tile, width: int, dtype: torch.dtype, device: torch.device, held_rows: int) -> dict[str, Any]:
    """For a pass in which a thread holds a slab of each of `held_rows` rows."""
    warps = min(_MOST_WARPS, triton.next_power_of_2(triton.cdiv(width, 32 * tile.columns)))
    columns = 2 * triton.cdiv(width, 2 * 32 * warps)
    vector = ALIGNMENT // dtype.itemsize
    most = max(vector, min(_MOST_SLAB_COLUMNS, tile.registers // held_rows))
    bounds = [0]
    while columns - bounds[-1] > most:
        bounds.append(bounds[-1] + most // vector * vector)
    row_bytes = width * dtype.itemsize
    prefetches = tile.prefetch and row_bytes % ALIGNMENT == 0 and _has_copy_engine(device)
    return {
        "D": width,
        "SLABS": (*bounds, columns),
        "WARPS": warps,
        "VECTOR": vector,
        "PREFETCH": row_bytes if prefetches else 0,
        "num_warps": warps,
    }


def _has_copy_engine(device: torch.device) -> bool:
    """Prefetching changes no result. The meta device stands for an H100."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (9, 0)
    return device.type == "meta"
