# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Phase 2 in Triton: the residual add, the merge with phase 1 and the pre-norm, on whole rows in registers.

Shapes: T tokens, D width, TILE the next power of two. Tensors are [T, D] unless marked.
`total` is the new partial sum, and `weight` its share of the read. A pointer is None where its tensor is.
"""

import triton
import triton.language as tl

# The columns of the [T, STATISTICS] float32 tensor that forward leaves for backward.
STATISTICS = tl.constexpr(4)
READ_RSTD, TOTAL_RSTD, LOGIT, WEIGHT = (tl.constexpr(column) for column in range(4))


@triton.jit
def _load_gain(gain_ptr, column, inside):
    """Backward recovers the read by dividing the output by the gain, which therefore must not be zero."""
    gain = tl.load(gain_ptr + column, inside, 1.0).to(tl.float32)
    return tl.where(tl.abs(gain) < 1e-20, 1e-20, gain)


@triton.jit(do_not_specialize_on_alignment=["lse_ptr"])
def merge_forward(
    mix_ptr,
    lse_ptr,  # [T]
    query_ptr,  # [D]
    gain_ptr,  # [D]; without it, the read is not normalised
    update_ptr,
    partial_ptr,
    total_ptr,  # written only if there are two terms to add
    normed_ptr,
    statistics_ptr,
    eps,
    norm_eps,
    D: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE)
    inside = column < D
    at = token * D + column
    statistics = statistics_ptr + token * STATISTICS
    read = tl.load(mix_ptr + at, inside, 0.0).to(tl.float32)
    if update_ptr is not None:
        total = tl.load(update_ptr + at, inside, 0.0)
        if partial_ptr is not None:
            # Rounded before it is read, so that this read, later ones and backward all see one value.
            total = (total.to(tl.float32) + tl.load(partial_ptr + at, inside, 0.0)).to(total.dtype)
            tl.store(total_ptr + at, total, inside)
        total = total.to(tl.float32)
        total_rstd = tl.rsqrt(tl.sum(total * total) / D + eps)
        logit = tl.sum(total * tl.load(query_ptr + column, inside, 0.0)) * total_rstd
        weight = tl.sigmoid(logit - tl.load(lse_ptr + token))
        read += weight * (total - read)
        tl.store(statistics + TOTAL_RSTD, total_rstd)
        tl.store(statistics + LOGIT, logit)
        tl.store(statistics + WEIGHT, weight)
    if gain_ptr is not None:
        read_rstd = tl.rsqrt(tl.sum(read * read) / D + norm_eps)
        tl.store(statistics + READ_RSTD, read_rstd)
        read = read * read_rstd * _load_gain(gain_ptr, column, inside)
    tl.store(normed_ptr + at, read, inside)


@triton.jit(do_not_specialize=["T"])
def merge_backward(
    dnormed_ptr,
    dlater_ptr,  # what later users of the total sent back
    normed_ptr,
    total_ptr,
    query_ptr,  # [D]
    gain_ptr,  # [D]
    statistics_ptr,
    dmix_ptr,
    dtotal_ptr,
    dlse_ptr,  # [T]
    sums_ptr,  # [programs, 2, D]: each program's part of the gain's and the query's gradients
    T,
    D: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
):
    column = tl.arange(0, TILE)
    inside = column < D
    if gain_ptr is not None:
        gain = _load_gain(gain_ptr, column, inside)
        inverse_gain = 1.0 / gain
    query = tl.load(query_ptr + column, inside, 0.0)
    dgain, dquery = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for index in tl.range(tl.program_id(0), T, tl.num_programs(0), num_stages=STAGES):
        token = tl.cast(index, tl.int64)
        at = token * D + column
        statistics = statistics_ptr + token * STATISTICS
        dread = tl.load(dnormed_ptr + at, inside, 0.0).to(tl.float32)
        read = tl.load(normed_ptr + at, inside, 0.0).to(tl.float32)
        if total_ptr is not None:
            total = tl.load(total_ptr + at, inside, 0.0).to(tl.float32)
        if dlater_ptr is not None:
            dlater = tl.load(dlater_ptr + at, inside, 0.0).to(tl.float32)
        if gain_ptr is not None:  # back through the norm
            read_rstd = tl.load(statistics + READ_RSTD)
            unit = read * inverse_gain  # the read at RMS one
            dgain += dread * unit
            dunit = dread * gain
            dread = (dunit - unit * (tl.sum(dunit * unit) / D)) * read_rstd
            read = unit * (1.0 / read_rstd)
        if total_ptr is not None:
            total_rstd = tl.load(statistics + TOTAL_RSTD)
            logit = tl.load(statistics + LOGIT)
            weight = tl.load(statistics + WEIGHT)
            dlogit = weight * tl.sum(dread * (total - read))
            ddot = dlogit * total_rstd
            dquery += ddot * total
            dtotal = weight * dread + ddot * (query - total * (logit * total_rstd / D))
            if dlater_ptr is not None:
                dtotal += dlater
            tl.store(dtotal_ptr + at, dtotal, inside)
            tl.store(dlse_ptr + token, -dlogit)
            dread *= 1.0 - weight
        tl.store(dmix_ptr + at, dread, inside)
    sums = sums_ptr + tl.program_id(0) * 2 * D + column
    tl.store(sums, dgain, inside)
    tl.store(sums + D, dquery, inside)
