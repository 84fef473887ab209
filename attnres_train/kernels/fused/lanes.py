# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""Triton helpers that spread one token's row over a program's threads, and its sources over a warp's lanes.

A *piece* is a tensor [threads, k]: k neighbouring columns in each thread. A *slab* is a tuple of pieces, which is
as much of a row as a thread holds at once. Its last pieces are narrower, so that hardly any column is padding.
A *table* is a tensor [threads] in which lane n of every warp holds a value of source n. One shuffle looks it up, so
the loops over sources need no shared memory, no barrier and no compilation for each number of sources.

What is loaded or stored has no axis for the warps: Triton 3.6 would lay the lanes along it.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)


@triton.jit
def numbers(WARPS: tl.constexpr):
    """Of each thread, and of its lane. All warps have the same tables, so the first threads store them."""
    thread = tl.arange(0, WARPS * LANES)
    return thread, thread % LANES


@triton.jit
def _indices(FIRST: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr):
    return tl.arange(0, WARPS * LANES)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :] + FIRST * WARPS * LANES


@triton.jit
def _piece(FIRST: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr):
    """The numbers of its columns, and of its pairs of columns."""
    return _indices(FIRST, WIDTH, WARPS), _indices(FIRST // 2, WIDTH // 2, WARPS)


@triton.jit
def slab_columns(FIRST: tl.constexpr, END: tl.constexpr, WARPS: tl.constexpr, VECTOR: tl.constexpr):
    """Where a slab lies that has each thread's values from FIRST up to END, an even number."""
    pieces = ()
    for first in tl.static_range(FIRST, END // VECTOR * VECTOR, VECTOR):
        pieces += (_piece(first, VECTOR, WARPS),)
    if END % VECTOR >= 4:
        pieces += (_piece(END // 8 * 8, 4, WARPS),)
    if END % 4:
        pieces += (_piece(END - 2, 2, WARPS),)
    return pieces


@triton.jit
def load(row_ptr, columns, exists, D: tl.constexpr, EVICTION: tl.constexpr):
    """A slab for `widen`, with zeros beyond the row's end."""
    slab = ()
    for i in tl.static_range(len(columns)):
        column, pair = columns[i]
        if row_ptr.dtype.element_ty == tl.bfloat16 and D % 2 == 0:  # as pairs they widen in half the instructions
            pair_ptr = row_ptr.to(tl.pointer_type(tl.uint32))
            slab += (tl.load(pair_ptr + pair, exists & (pair < D // 2), 0, eviction_policy=EVICTION),)
        else:
            slab += (tl.load(row_ptr + column, exists & (column < D), 0.0, eviction_policy=EVICTION),)
    return slab


@triton.jit
def widen(slab):
    """To float32, whose upper half a bf16 is."""
    wide = ()
    for i in tl.static_range(len(slab)):
        if slab[i].dtype == tl.uint32:
            wide += (tl.interleave(slab[i] << 16, slab[i] & 0xFFFF0000).to(tl.float32, bitcast=True),)
        else:
            wide += (slab[i].to(tl.float32),)
    return wide


@triton.jit
def store(row_ptr, columns, slab, D: tl.constexpr):
    for i in tl.static_range(len(columns)):
        column = columns[i][0]
        tl.store(row_ptr + column, slab[i], column < D, eviction_policy="evict_first")


@triton.jit
def zeros(columns):
    slab = ()
    for i in tl.static_range(len(columns)):
        slab += (tl.zeros(columns[i][0].shape, tl.float32),)
    return slab


@triton.jit
def add_scaled(total, factor, slab):
    """`factor` is [threads]."""
    result = ()
    for i in tl.static_range(len(slab)):
        result += (total[i] + factor[:, None] * slab[i],)
    return result


@triton.jit
def thread_dot(left, right):
    """Each thread's part of the dot product of two slabs."""
    total = tl.sum(left[0] * right[0], 1)
    for i in tl.static_range(1, len(left)):
        total += tl.sum(left[i] * right[i], 1)
    return total


@triton.jit
def _by_warp(table):
    return tl.reshape(table, (table.shape[0] // LANES, LANES))


@triton.jit
def _shuffle(table, lanes):
    return tl.reshape(tl.gather(_by_warp(table), _by_warp(lanes), 1), table.shape)


@triton.jit
def look_up(table, lane):
    return _shuffle(table, tl.full(table.shape, lane, tl.int32))


@triton.jit
def address_table(tensors, lane):
    table = tl.zeros(lane.shape, tl.int64)
    for i in tl.static_range(len(tensors)):
        table = tl.where(lane == i, tensors[i].to(tl.int64), table)
    return table


@triton.jit
def pointer(addresses, source, like_ptr):
    """[threads, 1]: where that source's tensor starts."""
    start = look_up(addresses, source).to(like_ptr.dtype)
    return tl.multiple_of(start, 16)[:, None]  # bytes; `inputs.dense` makes it true


@triton.jit
def reduce_in_warp(values, lane, MAXIMUM: tl.constexpr = False):
    """A table whose lane i has the sum, or the maximum, of `values[i]` over its warp.

    At each step a lane hands half of its values to its partner. Seven values take 9 shuffles, not 35.
    """
    for step in tl.static_range(5):
        partner = lane ^ (1 << step)
        is_upper = (lane & (1 << step)) != 0
        halved = ()
        for i in tl.static_range(0, len(values), 2):
            kept = values[i]
            given = values[i]
            if i + 1 < len(values):
                kept = tl.where(is_upper, values[i + 1], values[i])
                given = tl.where(is_upper, values[i], values[i + 1])
            taken = _shuffle(given, partner)
            halved += (tl.maximum(kept, taken) if MAXIMUM else kept + taken,)
        values = halved
    return values[0]


@triton.jit
def sum_over_warps(tables):
    """Every warp gets the sums."""
    sums = _sum_first_axis([_by_warp(table) for table in tables])
    return [tl.reshape(total, tables[0].shape) for total in sums]


@triton.jit
def _sum_first_axis(tables):
    """They are joined, since each reduction over warps costs barriers."""
    if len(tables) == 1:
        sums = (tl.broadcast_to(tl.sum(tables[0], 0, keep_dims=True), tables[0].shape),)
    else:
        pairs = ()
        for i in tl.static_range(0, len(tables), 2):
            pairs += (tl.join(tables[i], tables[(i + 1) % len(tables)]),)
        summed_pairs = _sum_first_axis(pairs)
        sums = ()
        for i in tl.static_range(len(tables)):
            sums += (tl.split(summed_pairs[i // 2])[i % 2],)
    return sums


@triton.jit
def prefetch(addresses, offset, wanted, BYTES: tl.constexpr):
    """Asks Hopper's copy engine to bring whole rows into L2. Registers could hold too few loads in flight."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [addresses + offset, wanted.to(tl.int32), tl.full(addresses.shape, BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
