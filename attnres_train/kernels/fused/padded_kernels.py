# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Phase 1 in Triton: up to 16 reads over a group of up to 16 sources, one token a program.

Shapes: T tokens, D width, N sources in the group, S reads, TILE columns at a time.
Sources and reads are padded to the 16 rows of a tensor-core tile, so one compilation serves every N and S.
Plural arguments such as `sources` are tuples of 16 pointers to [T, D]; a `*_bits` argument says which exist.
"""

import triton
import triton.language as tl

from attnres_train.kernels.fused.group import GROUP

ROWS = tl.constexpr(GROUP)


@triton.jit
def _row_pointers(tensors):
    """[16, 1] pointers, so that separate tensors load as the rows of one tile without being stacked."""
    row = tl.arange(0, ROWS)
    pointers = tensors[0] + row * 0
    for i in tl.static_range(1, ROWS):
        pointers = tl.where(row == i, tensors[i], pointers)
    return tl.multiple_of(pointers, 16)[:, None]  # bytes; `inputs.dense` makes it true


@triton.jit
def _row_mask(bits):
    return ((bits >> tl.arange(0, ROWS)) & 1 != 0)[:, None]


@triton.jit(do_not_specialize=["T", "N", "S"])
def read_forward(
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
    S,
    eps,
    D: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, TILE)[None, :]
    at = token * D + column
    source_ptr = _row_pointers(sources) + at
    mix_ptr = _row_pointers(mixes) + at
    is_source = (row < N)[:, None]
    is_read = (row < S)[:, None]

    dots, gram = tl.zeros([ROWS, ROWS], tl.float32), tl.zeros([ROWS, ROWS], tl.float32)
    for k in range(0, D, TILE):
        inside = column + k < D
        source = tl.load(source_ptr + k, is_source & inside, 0.0)
        query = tl.load(query_ptr + row[:, None] * D + column + k, is_read & inside, 0.0)
        dots = tl.dot(query, tl.trans(source), dots, input_precision="ieee")
        gram = tl.dot(source, tl.trans(source), gram, input_precision="ieee")
    rstd = tl.rsqrt(tl.sum(tl.where(row[:, None] == row[None, :], gram, 0.0), 0) / D + eps)
    logit = tl.where((row < N)[None, :], dots * rstd[None, :], -float("inf"))
    top = tl.max(logit, 1)
    lse = top + tl.log(tl.sum(tl.exp(logit - top[:, None]), 1))
    if earlier_lse_ptr is not None:
        earlier_ptr = _row_pointers(earlier_mixes) + at
        earlier_lse = tl.load(earlier_lse_ptr + row * T + token, row < S, 0.0)
        lse = tl.maximum(lse, earlier_lse) + tl.log(1.0 + tl.exp(-tl.abs(lse - earlier_lse)))
        earlier_weight = tl.exp(earlier_lse - lse)[:, None]
    weight = tl.exp(logit - lse[:, None]).to(query_ptr.dtype.element_ty)
    tl.store(logit_ptr + (token * S + row[:, None]) * N + row[None, :], logit, is_read & (row < N)[None, :])
    tl.store(rstd_ptr + token * N + row, rstd, row < N)
    tl.store(lse_ptr + row * T + token, lse, row < S)

    for k in range(0, D, TILE):  # this second pass over the sources comes from cache
        inside = column + k < D
        source = tl.load(source_ptr + k, is_source & inside, 0.0, eviction_policy="evict_first")
        mix = tl.dot(weight, source, input_precision="ieee")
        if earlier_lse_ptr is not None:
            mix += earlier_weight * tl.load(earlier_ptr + k, is_read & inside, 0.0)
        tl.store(mix_ptr + k, mix, is_read & inside)


@triton.jit
def _dweight(source_ptr, is_source, dmix_ptr, has_dmix, D: tl.constexpr, TILE: tl.constexpr):
    """The gradient of the softmax weights, [reads, sources]."""
    column = tl.arange(0, TILE)[None, :]
    dweight = tl.zeros([ROWS, ROWS], tl.float32)
    for k in range(0, D, TILE):
        source = tl.load(source_ptr + k, is_source & (column + k < D), 0.0)
        dmix = tl.load(dmix_ptr + k, has_dmix & (column + k < D), 0.0)
        dweight = tl.dot(dmix, tl.trans(source), dweight, input_precision="ieee")
    return dweight


@triton.jit
def _logit_and_weight(logit_ptr, lse_ptr, token, T, N, S):
    """Both are [reads, sources], and zero in the padding."""
    row = tl.arange(0, ROWS)
    is_pair = (row < S)[:, None] & (row < N)[None, :]
    logit = tl.load(logit_ptr + (token * S + row[:, None]) * N + row[None, :], is_pair, 0.0)
    lse = tl.load(lse_ptr + row * T + token, row < S, 0.0)
    return logit, tl.where(is_pair, tl.exp(logit - lse[:, None]), 0.0)


@triton.jit(do_not_specialize=["dmix_bits", "T", "N", "S"], do_not_specialize_on_alignment=["share_ptr"])
def read_backward_share(
    sources,
    dmixes,
    dmix_bits,
    lse_ptr,  # [S, T], over all groups
    logit_ptr,
    share_ptr,  # [S, T]
    T: tl.int64,
    N,
    S,
    D: tl.constexpr,
    TILE: tl.constexpr,
):
    """This group's share of sum(weight * dweight), which the softmax's backward needs over all sources."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, ROWS)
    at = token * D + tl.arange(0, TILE)[None, :]
    source_ptr = _row_pointers(sources) + at
    dmix_ptr = _row_pointers(dmixes) + at
    dweight = _dweight(source_ptr, (row < N)[:, None], dmix_ptr, _row_mask(dmix_bits), D, TILE)
    _, weight = _logit_and_weight(logit_ptr, lse_ptr, token, T, N, S)
    tl.store(share_ptr + row * T + token, tl.sum(weight * dweight, 1), row < S)


@triton.jit(do_not_specialize=["dmix_bits", "dlater_bits", "T", "N", "S"], do_not_specialize_on_alignment=["dlse_ptr"])
def read_backward(
    sources,
    query_ptr,
    dmixes,
    dmix_bits,
    dlaters,  # what later readers of the sources sent back, or None if none did
    dlater_bits,
    dlse_ptr,  # [S, T], less the other groups' shares
    lse_ptr,  # [S, T], over all groups
    logit_ptr,
    rstd_ptr,
    dsources,
    ddot_ptr,  # [N, T, 16]: the gradient of query . source
    T: tl.int64,
    N,
    S,
    D: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, TILE)[None, :]
    at = token * D + column
    source_ptr = _row_pointers(sources) + at
    dmix_ptr = _row_pointers(dmixes) + at
    dsource_ptr = _row_pointers(dsources) + at
    is_source = (row < N)[:, None]
    is_read = (row < S)[:, None]
    has_dmix = _row_mask(dmix_bits)
    if dlaters is not None:
        dlater_ptr = _row_pointers(dlaters) + at
        has_dlater = _row_mask(dlater_bits)

    dweight = _dweight(source_ptr, is_source, dmix_ptr, has_dmix, D, TILE)
    logit, weight = _logit_and_weight(logit_ptr, lse_ptr, token, T, N, S)
    rstd = tl.load(rstd_ptr + token * N + row, row < N, 0.0)
    shift = tl.load(dlse_ptr + row * T + token, row < S, 0.0) - tl.sum(weight * dweight, 1)
    dlogit = weight * (dweight + shift[:, None])
    ddot = dlogit * rstd[None, :]
    shrink = tl.sum(dlogit * logit, 0) * rstd * rstd / D  # through the key norm
    tl.store(ddot_ptr + (row[None, :] * T + token) * ROWS + row[:, None], ddot, (row < N)[None, :])

    weight_t = tl.trans(weight).to(query_ptr.dtype.element_ty)
    ddot_t = tl.trans(ddot).to(query_ptr.dtype.element_ty)
    for k in range(0, D, TILE):
        inside = column + k < D
        dmix = tl.load(dmix_ptr + k, has_dmix & inside, 0.0, eviction_policy="evict_first")
        query = tl.load(query_ptr + row[:, None] * D + column + k, is_read & inside, 0.0)
        dsource = tl.dot(weight_t, dmix, input_precision="ieee")
        dsource = tl.dot(ddot_t, query, dsource, input_precision="ieee")
        source = tl.load(source_ptr + k, is_source & inside, 0.0, eviction_policy="evict_first")
        dsource -= shrink[:, None] * source
        if dlaters is not None:
            dsource += tl.load(dlater_ptr + k, has_dlater & inside, 0.0, eviction_policy="evict_first")
        tl.store(dsource_ptr + k, dsource, is_source & inside)
