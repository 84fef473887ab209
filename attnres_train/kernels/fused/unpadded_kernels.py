# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""Phase 1 in Triton without padded tiles: plain multiply-adds, one token a program. See `lanes` for its words.

Shapes: T tokens, D width, N sources in the group, S reads. Each S is a compilation of its own, and N is not.
`sources`, `dlaters` and `dsources` are tuples of 16 pointers to [T, D], and the mixes and their gradients of S.
A `*_SLABS` tuple has the bounds of each slab among a thread's values. PREFETCH is a row's bytes, or 0 for none.
Every loop over sources loads the next one before it computes with the present one.
"""

import triton
import triton.language as tl

from attnres_train.kernels.fused import lanes
from attnres_train.kernels.fused.group import GROUP

ROWS = tl.constexpr(GROUP)


@triton.jit
def _dots(
    probe_ptrs,  # S rows
    addresses,
    at,
    N,
    SQUARES: tl.constexpr,
    D: tl.constexpr,
    SLABS: tl.constexpr,
    WARPS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """For each probe a table of its dot products with the sources. With SQUARES, one more of their own."""
    lane = lanes.numbers(WARPS)[1]
    like = probe_ptrs[0]
    tables = ()
    for _ in tl.static_range(len(probe_ptrs) + SQUARES):
        tables += (tl.zeros(lane.shape, tl.float32),)
    for slab in tl.static_range(len(SLABS) - 1):
        columns = lanes.slab_columns(SLABS[slab], SLABS[slab + 1], WARPS, VECTOR)
        tables = _add_dots(tables, probe_ptrs, addresses, at, N, columns, lane, like, D)
    return lanes.sum_over_warps(tables)


@triton.jit
def _add_dots(tables, probe_ptrs, addresses, at, N, columns, lane, like, D: tl.constexpr):
    following = lanes.load(lanes.pointer(addresses, 0, like) + at, columns, True, D, "")
    probes = ()
    for s in tl.static_range(len(probe_ptrs)):
        probes += (lanes.widen(lanes.load(probe_ptrs[s], columns, True, D, "")),)
    for n in range(N):
        source = lanes.widen(following)
        following = lanes.load(lanes.pointer(addresses, n + 1, like) + at, columns, n + 1 < N, D, "")
        parts = ()
        for s in tl.static_range(len(probes)):
            parts += (lanes.thread_dot(probes[s], source),)
        if len(tables) > len(probes):
            parts += (lanes.thread_dot(source, source),)
        sums = lanes.reduce_in_warp(parts, lane)
        updated = ()
        for s in tl.static_range(len(tables)):
            updated += (tl.where(lane == n, tables[s] + lanes.look_up(sums, s), tables[s]),)
        tables = updated
    return tables


@triton.jit(do_not_specialize=["T", "N"])
def unpadded_forward(
    sources,
    query_ptr,  # [S, D]
    earlier_mixes,  # the result over all earlier groups, or None for the first
    earlier_lse_ptr,
    mixes,
    lse_ptr,  # [S, T]
    logit_ptr,  # [T, S, N]
    rstd_ptr,  # [T, N]
    T: tl.int64,
    N,
    eps,
    D: tl.constexpr,
    SLABS: tl.constexpr,
    WARPS: tl.constexpr,
    VECTOR: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    S: tl.constexpr = len(mixes)
    token = tl.program_id(0).to(tl.int64)
    thread, lane = lanes.numbers(WARPS)
    is_source = lane < N
    addresses = lanes.address_table(sources, lane)
    if PREFETCH:
        lanes.prefetch(addresses, token * PREFETCH, thread < N, PREFETCH)
    query_ptrs = ()
    for s in tl.static_range(S):
        query_ptrs += (query_ptr + s * D,)

    dots = _dots(query_ptrs, addresses, token * D, N, 1, D, SLABS, WARPS, VECTOR)
    rstd = tl.rsqrt(dots[S] * (1.0 / D) + eps)
    tl.store(rstd_ptr + token * N + lane, rstd, thread < N)
    logits = ()
    for s in tl.static_range(S):
        logits += (tl.where(is_source, dots[s] * rstd, -float("inf")),)
        tl.store(logit_ptr + (token * S + s) * N + lane, logits[s], thread < N)
    lse = _log_sum_exp(logits, lane)  # lane s has read s's
    earlier_weight = None
    if earlier_lse_ptr is not None:
        earlier_lse = tl.load(earlier_lse_ptr + lane * T + token, lane < S, 0.0)
        lse = tl.maximum(lse, earlier_lse) + tl.log(1.0 + tl.exp(-tl.abs(lse - earlier_lse)))
        earlier_weight = tl.exp(earlier_lse - lse)
    tl.store(lse_ptr + lane * T + token, lse, thread < S)
    weights = _weights(logits, lse, is_source)

    for slab in tl.static_range(len(SLABS) - 1):  # this second pass over the sources comes from cache
        columns = lanes.slab_columns(SLABS[slab], SLABS[slab + 1], WARPS, VECTOR)
        _mix(mixes, weights, earlier_mixes, earlier_weight, addresses, token * D, N, columns, D)


@triton.jit
def _log_sum_exp(logits, lane):
    top = lanes.reduce_in_warp(logits, lane, MAXIMUM=True)
    terms = ()
    for s in tl.static_range(len(logits)):
        terms += (tl.exp(logits[s] - lanes.look_up(top, s)),)
    return top + tl.log(lanes.reduce_in_warp(terms, lane))


@triton.jit
def _weights(logits, lse, is_source):
    weights = ()
    for s in tl.static_range(len(logits)):
        weights += (tl.where(is_source, tl.exp(logits[s] - lanes.look_up(lse, s)), 0.0),)
    return weights


@triton.jit
def _mix(mixes, weights, earlier_mixes, earlier_weight, addresses, at, N, columns, D: tl.constexpr):
    like = mixes[0]
    following = lanes.load(lanes.pointer(addresses, 0, like) + at, columns, True, D, "evict_first")
    totals = ()
    for s in tl.static_range(len(mixes)):
        total = lanes.zeros(columns)
        if earlier_mixes is not None:
            earlier = lanes.load(earlier_mixes[s] + at, columns, True, D, "evict_first")
            total = lanes.add_scaled(total, lanes.look_up(earlier_weight, s), lanes.widen(earlier))
        totals += (total,)
    for n in range(N):
        source = lanes.widen(following)
        following = lanes.load(lanes.pointer(addresses, n + 1, like) + at, columns, n + 1 < N, D, "evict_first")
        updated = ()
        for s in tl.static_range(len(mixes)):
            updated += (lanes.add_scaled(totals[s], lanes.look_up(weights[s], n), source),)
        totals = updated
    for s in tl.static_range(len(mixes)):
        lanes.store(mixes[s] + at, columns, totals[s], D)


@triton.jit
def _softmax_terms(
    sources,
    dmixes,
    lse_ptr,
    logit_ptr,
    token,
    T,
    N,
    D: tl.constexpr,
    SLABS: tl.constexpr,
    WARPS: tl.constexpr,
    VECTOR: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """For each read, tables of the logits, the weights and the weights' gradients, with zeros in unused lanes.

    Last comes sum(weight * dweight) over this group, with read s's in lane s.
    """
    S: tl.constexpr = len(dmixes)
    thread, lane = lanes.numbers(WARPS)
    addresses = lanes.address_table(sources, lane)
    if PREFETCH:
        lanes.prefetch(addresses, token * PREFETCH, thread < N, PREFETCH)
        if len(SLABS) > 2:  # or their own loads ask for the whole rows at once
            lanes.prefetch(lanes.address_table(dmixes, lane), token * PREFETCH, thread < S, PREFETCH)
    dmix_ptrs = ()
    logits = ()
    for s in tl.static_range(S):
        dmix_ptrs += (dmixes[s] + token * D,)
        logits += (tl.load(logit_ptr + (token * S + s) * N + lane, lane < N, 0.0),)
    lse = tl.load(lse_ptr + lane * T + token, lane < S, 0.0)
    dweights = _dots(dmix_ptrs, addresses, token * D, N, 0, D, SLABS, WARPS, VECTOR)
    weights = _weights(logits, lse, lane < N)
    products = ()
    for s in tl.static_range(S):
        products += (weights[s] * dweights[s],)
    return logits, weights, dweights, lanes.reduce_in_warp(products, lane)


@triton.jit(do_not_specialize=["T", "N"], do_not_specialize_on_alignment=["share_ptr"])
def unpadded_backward_share(
    sources,
    dmixes,
    lse_ptr,  # [S, T], over all groups
    logit_ptr,
    share_ptr,  # [S, T]
    T: tl.int64,
    N,
    D: tl.constexpr,
    SLABS: tl.constexpr,
    WARPS: tl.constexpr,
    VECTOR: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """This group's share of sum(weight * dweight), which the softmax's backward needs over all sources."""
    token = tl.program_id(0).to(tl.int64)
    thread, lane = lanes.numbers(WARPS)
    share = _softmax_terms(sources, dmixes, lse_ptr, logit_ptr, token, T, N, D, SLABS, WARPS, VECTOR, PREFETCH)[3]
    tl.store(share_ptr + lane * T + token, share, thread < len(dmixes))


@triton.jit(do_not_specialize=["dlater_bits", "T", "N"], do_not_specialize_on_alignment=["dlse_ptr"])
def unpadded_backward(
    sources,
    query_ptr,
    dmixes,
    dlaters,  # what later readers of the sources sent back
    dlater_bits,  # which of them did
    dlse_ptr,  # [S, T], less the other groups' shares
    lse_ptr,  # [S, T], over all groups
    logit_ptr,
    rstd_ptr,
    dsources,
    ddot_ptr,  # [N, T, 16]: the gradient of query . source
    T: tl.int64,
    N,
    D: tl.constexpr,
    SLABS: tl.constexpr,
    DSOURCE_SLABS: tl.constexpr,
    WARPS: tl.constexpr,
    VECTOR: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    S: tl.constexpr = len(dmixes)
    token = tl.program_id(0).to(tl.int64)
    thread, lane = lanes.numbers(WARPS)
    rstd = tl.load(rstd_ptr + token * N + lane, lane < N, 0.0)
    dlse = tl.load(dlse_ptr + lane * T + token, lane < S, 0.0)
    logits, weights, dweights, share = _softmax_terms(
        sources, dmixes, lse_ptr, logit_ptr, token, T, N, D, SLABS, WARPS, VECTOR, PREFETCH
    )
    addresses = (
        lanes.address_table(sources, lane),
        lanes.address_table(dlaters, lane),
        lanes.address_table(dsources, lane),
    )
    if PREFETCH:
        lanes.prefetch(addresses[1], token * PREFETCH, (thread < N) & ((dlater_bits >> lane) & 1 != 0), PREFETCH)

    ddots = ()
    shrink = tl.zeros(lane.shape, tl.float32)  # through the key norm
    for s in tl.static_range(S):
        dlogit = weights[s] * (dweights[s] + lanes.look_up(dlse - share, s))
        ddots += (dlogit * rstd,)
        shrink -= dlogit * logits[s]
        tl.store(ddot_ptr + (lane * T + token) * ROWS + s, ddots[s], thread < N)
    shrink *= rstd * rstd * (1.0 / D)
    source = tl.arange(0, ROWS)[:, None]
    read = tl.arange(0, ROWS)[None, :]
    tl.store(ddot_ptr + (source * T + token) * ROWS + read, 0.0, (source < N) & (read >= S))

    for slab in tl.static_range(len(DSOURCE_SLABS) - 1):
        columns = lanes.slab_columns(DSOURCE_SLABS[slab], DSOURCE_SLABS[slab + 1], WARPS, VECTOR)
        _dsources(addresses, dlater_bits, dmixes, query_ptr, weights + ddots, shrink, token * D, N, columns, D)


@triton.jit
def _dsources(addresses, dlater_bits, dmixes, query_ptr, factors, shrink, at, N, columns, D: tl.constexpr):
    """Each is its later gradient, plus multiples of itself, of the mixes' gradients and of the queries."""
    sources, dlaters, dsources = addresses
    following = lanes.load(lanes.pointer(sources, 0, query_ptr) + at, columns, True, D, "evict_first")
    dfollowing = lanes.load(lanes.pointer(dlaters, 0, query_ptr) + at, columns, dlater_bits & 1 != 0, D, "evict_first")
    terms = ()
    for s in tl.static_range(len(dmixes)):
        terms += (lanes.widen(lanes.load(dmixes[s] + at, columns, True, D, "evict_first")),)
    for s in tl.static_range(len(dmixes)):
        terms += (lanes.widen(lanes.load(query_ptr + s * D, columns, True, D, "")),)
    for n in range(N):
        total = lanes.add_scaled(lanes.widen(dfollowing), lanes.look_up(shrink, n), lanes.widen(following))
        has_dlater = (dlater_bits >> (n + 1)) & 1 != 0
        following = lanes.load(lanes.pointer(sources, n + 1, query_ptr) + at, columns, n + 1 < N, D, "evict_first")
        dfollowing = lanes.load(lanes.pointer(dlaters, n + 1, query_ptr) + at, columns, has_dlater, D, "evict_first")
        for i in tl.static_range(len(terms)):
            total = lanes.add_scaled(total, lanes.look_up(factors[i], n), terms[i])
        lanes.store(lanes.pointer(dsources, n, query_ptr) + at, columns, total, D)


@triton.jit(do_not_specialize=["T", "S"], do_not_specialize_on_alignment=["sums_ptr"])
def unpadded_query_gradient(
    sources,
    ddot_ptr,  # [N, T, 16]
    sums_ptr,  # [N, splits, S, D]
    T: tl.int64,
    S,
    D: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """One source's part over a share of the tokens. As a GEMM, which pads only the small operand."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    n = tl.program_id(2)
    source_ptr = sources[0]
    for i in tl.static_range(1, ROWS):
        source_ptr = tl.where(n == i, sources[i], source_ptr)
    source_ptr = tl.multiple_of(source_ptr, 16)
    read = tl.arange(0, ROWS)
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([ROWS, TILE], tl.float32)
    for first in range(split * TOKENS, T, splits * TOKENS):
        token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        ddot = tl.load(ddot_ptr + (n * T + token) * ROWS + read[None, :], token < T, 0.0)
        source = tl.load(source_ptr + token * D + column, (token < T) & (column < D), 0.0)
        total = tl.dot(tl.trans(ddot), source, total, input_precision="ieee")
    rows = (n * splits + split) * S + read[:, None]
    tl.store(sums_ptr + rows * D + column, total, (read[:, None] < S) & (column < D))
