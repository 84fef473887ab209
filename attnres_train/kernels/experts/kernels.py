# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The experts' products, each with the memory-bound work that surrounds it.

Shapes: T tokens, R (token, choice) pairs sorted by expert, H hidden, F an expert's width, E experts.
A program computes one BM x BN tile of a result, BK terms at a time. `ends` [E] is where each expert's pairs stop,
`tokens` [R] is each sorted pair's token, and `order` [R] its place among the unsorted pairs.
"""

import triton
import triton.language as tl


@triton.jit
def _row_tile(ends_ptr, tile, E: tl.constexpr, BM: tl.constexpr):
    """The expert of this tile of pairs, its first pair, and where that expert's stop.

    No tile spans two experts. The host cannot know how many tiles that makes, so it launches the most that there can
    be. The surplus ones get a first pair that is not below their stop.
    """
    experts = tl.arange(0, triton.next_power_of_2(E))
    stops = tl.load(ends_ptr + experts, experts < E, 0)
    starts = tl.load(ends_ptr + experts - 1, (experts > 0) & (experts < E), 0)
    tiles = (stops - starts + BM - 1) // BM
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    is_own = experts == expert
    first = tl.sum(tl.where(is_own, starts + (tile - tiles_so_far + tiles) * BM, 0), 0)
    return expert.to(tl.int64), first, tl.sum(tl.where(is_own, stops, 0), 0)


@triton.jit(do_not_specialize_on_alignment=["order_ptr", "tokens_ptr", "weights_ptr", "ends_ptr"])
def gate_up_forward(
    rows_ptr,  # [T, H]
    matrices_ptr,  # [E, 2F, H]
    weights_ptr,  # [R], unsorted
    order_ptr,
    tokens_ptr,
    ends_ptr,
    gate_up_ptr,  # [R, 2F], or None if no backward pass needs it
    activation_ptr,  # [R, F]: silu(gate) * up * weight
    E: tl.constexpr,
    H: tl.constexpr,
    F: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = triton.cdiv(2 * F, BN)
    expert, first, stop = _row_tile(ends_ptr, tl.program_id(0) // COLUMN_TILES, E, BM)
    if first >= stop:
        return
    first_unit = tl.program_id(0) % COLUMN_TILES * (BN // 2)
    pair = first + tl.arange(0, BM)
    term = tl.arange(0, BK)
    # A unit's gate and up are neighbouring columns, so that one thread ends up with both. Rows and columns beyond
    # the ends repeat valid ones, which spares the loop their masks.
    column = tl.arange(0, BN)
    matrix_row = column % 2 * F + tl.minimum(first_unit + column // 2, F - 1)
    left = rows_ptr + tl.load(tokens_ptr + pair, pair < stop, 0)[:, None] * H + term[None, :]
    right = matrices_ptr + (expert * 2 * F + matrix_row[None, :]) * H + term[:, None]
    total = tl.zeros([BM, BN], tl.float32)
    for k in range(0, H, BK):
        rows = tl.load(left + k, term[None, :] < H - k, 0.0)
        matrix = tl.load(right + k, term[:, None] < H - k, 0.0)
        total = tl.dot(rows, matrix, total, input_precision="ieee")

    # Rounded first, so that backward sees the very values that the activation was made of.
    gate, up = tl.split(tl.reshape(total.to(rows_ptr.dtype.element_ty), [BM, BN // 2, 2]))
    unit = first_unit + tl.arange(0, BN // 2)[None, :]
    place = pair.to(tl.int64)[:, None]
    inside = (pair < stop)[:, None] & (unit < F)
    if gate_up_ptr is not None:
        tl.store(gate_up_ptr + place * 2 * F + unit, gate, inside)
        tl.store(gate_up_ptr + place * 2 * F + F + unit, up, inside)
    weight = tl.load(weights_ptr + tl.load(order_ptr + pair, pair < stop, 0)).to(tl.float32)
    gate = gate.to(tl.float32)
    tl.store(activation_ptr + place * F + unit, gate * tl.sigmoid(gate) * up.to(tl.float32) * weight[:, None], inside)


@triton.jit(do_not_specialize_on_alignment=["order_ptr", "tokens_ptr", "weights_ptr", "ends_ptr"])
def down_backward(
    doutput_ptr,  # [T, H]: the gradient of the sum over a token's experts
    matrices_ptr,  # [E, H, F]
    weights_ptr,  # [R], unsorted
    order_ptr,
    tokens_ptr,
    ends_ptr,
    gate_up_ptr,  # [R, 2F]
    dgate_up_ptr,  # [R, 2F]
    dweights_ptr,  # [R, column tiles], unsorted: each tile's part of a weight's gradient
    E: tl.constexpr,
    H: tl.constexpr,
    F: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = triton.cdiv(F, BN)
    expert, first, stop = _row_tile(ends_ptr, tl.program_id(0) // COLUMN_TILES, E, BM)
    if first >= stop:
        return
    column_tile = tl.program_id(0) % COLUMN_TILES
    pair = first + tl.arange(0, BM)
    term = tl.arange(0, BK)
    unit = column_tile * BN + tl.arange(0, BN)[None, :]
    left = doutput_ptr + tl.load(tokens_ptr + pair, pair < stop, 0)[:, None] * H + term[None, :]
    right = matrices_ptr + (expert * H + term[:, None]) * F + unit
    dactivation = tl.zeros([BM, BN], tl.float32)
    for k in range(0, H, BK):
        doutput = tl.load(left + k, term[None, :] < H - k, 0.0)
        matrix = tl.load(right + k * F, (term[:, None] < H - k) & (unit < F), 0.0)
        dactivation = tl.dot(doutput, matrix, dactivation, input_precision="ieee")

    at = pair.to(tl.int64)[:, None] * 2 * F + unit
    inside = (pair < stop)[:, None] & (unit < F)
    unsorted = tl.load(order_ptr + pair, pair < stop, 0)
    weight = tl.load(weights_ptr + unsorted).to(tl.float32)[:, None]
    gate = tl.load(gate_up_ptr + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + at + F, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    dup = dactivation * gate * sigmoid  # before the weight
    tl.store(dweights_ptr + unsorted * COLUMN_TILES + column_tile, tl.sum(dup * up, 1), pair < stop)
    tl.store(dgate_up_ptr + at + F, dup * weight, inside)
    tl.store(dgate_up_ptr + at, dactivation * weight * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), inside)


@triton.jit(do_not_specialize_on_alignment=["gradient_tokens_ptr", "rows_tokens_ptr", "ends_ptr"])
def accumulate_weight_gradient(
    total_ptr,  # [E, OUTPUTS, INPUTS], float32
    gradient_ptr,  # [R, OUTPUTS], or [T, OUTPUTS] with its tokens
    gradient_tokens_ptr,
    rows_ptr,  # [R, INPUTS], or [T, INPUTS] with its tokens
    rows_tokens_ptr,
    ends_ptr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """One program sums all of an expert's pairs for its tile, so the order of the sum is fixed."""
    COLUMN_TILES: tl.constexpr = triton.cdiv(INPUTS, BN)
    expert = tl.num_programs(1) - 1 - tl.program_id(1)  # a shared expert is the last, and must not start last
    start = tl.load(ends_ptr + expert - 1, expert > 0, 0)
    stop = tl.load(ends_ptr + expert)
    if start == stop:
        return
    output = tl.program_id(0) // COLUMN_TILES * BM + tl.arange(0, BM)
    column = tl.program_id(0) % COLUMN_TILES * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for first in range(start, stop, BK):
        pair = first + tl.arange(0, BK)
        is_pair = (pair < stop)[:, None]
        left = gradient_ptr + _row_numbers(gradient_tokens_ptr, pair, stop) * OUTPUTS + output[None, :]
        right = rows_ptr + _row_numbers(rows_tokens_ptr, pair, stop) * INPUTS + column
        gradient = tl.load(left, is_pair & (output[None, :] < OUTPUTS), 0.0)
        rows = tl.load(right, is_pair & (column < INPUTS), 0.0)
        total = tl.dot(tl.trans(gradient), rows, total, input_precision="ieee")
    at = total_ptr + (expert.to(tl.int64) * OUTPUTS + output[:, None]) * INPUTS + column
    inside = (output[:, None] < OUTPUTS) & (column < INPUTS)
    tl.atomic_add(at, total, inside, sem="relaxed")  # loading the sum would take 60 more registers


@triton.jit
def _row_numbers(tokens_ptr, pair, stop):
    if tokens_ptr is None:
        return pair.to(tl.int64)[:, None]
    else:  # noqa: RET505 (Triton would compile what follows the branch too)
        return tl.load(tokens_ptr + pair, pair < stop, 0)[:, None]
