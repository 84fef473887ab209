"""Launches the experts' kernels, each as a torch operator. Shapes are as in `kernels.py`."""

import torch
import triton
from torch import Tensor

from attnres_train.kernels.experts import kernels
from attnres_train.kernels.fused.inputs import check_rows, dense
from attnres_train.kernels.fused.operators import operator

Tile = dict[str, int]

# Fixed, not tuned by timing, so that runs repeat. In bf16 two programs fit on a multiprocessor, so that one's
# products cover the other's loads and stores. float32 has no tensor cores.
_FLOAT32_TILE = {"BM": 32, "BN": 64, "BK": 32, "num_warps": 4, "num_stages": 2}
TILES: dict[str, dict[torch.dtype, Tile]] = {
    "gate_up_forward": {
        torch.bfloat16: {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3},
        torch.float32: _FLOAT32_TILE,
    },
    "down_backward": {
        torch.bfloat16: {"BM": 128, "BN": 64, "BK": 64, "num_warps": 8, "num_stages": 4},
        torch.float32: _FLOAT32_TILE,
    },
    "accumulate_weight_gradient": {
        torch.bfloat16: {"BM": 128, "BN": 128, "BK": 32, "num_warps": 8, "num_stages": 7},
        torch.float32: _FLOAT32_TILE,
    },
}


def _gate_up_outputs(
    rows: Tensor, matrices: Tensor, weights: Tensor, order: Tensor, tokens: Tensor, ends: Tensor, keeps_gate_up: bool
) -> list[Tensor]:
    pairs = len(order)
    width = matrices.shape[1] // 2
    return [rows.new_empty(pairs, width), rows.new_empty(pairs * keeps_gate_up, 2 * width)]


@operator("gate_up_forward", _gate_up_outputs)
def gate_up_forward(
    rows: Tensor, matrices: Tensor, weights: Tensor, order: Tensor, tokens: Tensor, ends: Tensor, keeps_gate_up: bool
) -> list[Tensor]:
    """The sorted pairs' weighted activations [R, F]; and their gates and ups [R, 2F], or none of them."""
    check_rows("rows", rows)
    activation, gate_up = _gate_up_outputs(rows, matrices, weights, order, tokens, ends, keeps_gate_up)
    E, columns, H = matrices.shape
    tile = TILES["gate_up_forward"][rows.dtype]
    programs = _most_row_tiles(len(order), E, tile) * triton.cdiv(columns, tile["BN"])
    kernels.gate_up_forward[(programs,)](
        dense(rows), matrices, weights.contiguous(), order, tokens, ends,
        gate_up if keeps_gate_up else None, activation, E, H, columns // 2, **tile,
    )  # fmt: skip
    return [activation, gate_up]


def _down_outputs(
    doutput: Tensor, matrices: Tensor, weights: Tensor, order: Tensor, tokens: Tensor, ends: Tensor, gate_up: Tensor
) -> list[Tensor]:
    column_tiles = triton.cdiv(matrices.shape[2], TILES["down_backward"][doutput.dtype]["BN"])
    return [gate_up.new_empty(gate_up.shape), weights.new_empty(*weights.shape, column_tiles, dtype=torch.float32)]


@operator("down_backward", _down_outputs)
def down_backward(
    doutput: Tensor, matrices: Tensor, weights: Tensor, order: Tensor, tokens: Tensor, ends: Tensor, gate_up: Tensor
) -> list[Tensor]:
    """From the gradient [T, H] of the experts' sum, that of `gate_up`, and parts that sum to that of `weights`."""
    dgate_up, dweight_parts = _down_outputs(doutput, matrices, weights, order, tokens, ends, gate_up)
    E, H, F = matrices.shape
    tile = TILES["down_backward"][doutput.dtype]
    kernels.down_backward[(_most_row_tiles(len(order), E, tile) * dweight_parts.shape[-1],)](
        dense(doutput), matrices, weights.contiguous(), order, tokens, ends, gate_up, dgate_up, dweight_parts,
        E, H, F, **tile,
    )  # fmt: skip
    return [dgate_up, dweight_parts]


@torch.library.custom_op("attnres::accumulate_weight_gradient", mutates_args=["total"])
def accumulate_weight_gradient(
    total: Tensor,
    gradient: Tensor,
    gradient_tokens: Tensor | None,
    rows: Tensor,
    rows_tokens: Tensor | None,
    ends: Tensor,
) -> None:
    """Adds each expert's `gradient.T @ rows` to `total`. An operand with tokens has a row for each token, not pair."""
    E, outputs, inputs = total.shape
    tile = TILES["accumulate_weight_gradient"][rows.dtype]
    tiles = triton.cdiv(outputs, tile["BM"]) * triton.cdiv(inputs, tile["BN"])
    with torch.cuda.device_of(total):
        kernels.accumulate_weight_gradient[(tiles, E)](
            total, dense(gradient), gradient_tokens, dense(rows), rows_tokens, ends, outputs, inputs, **tile
        )


def _most_row_tiles(pairs: int, experts: int, tile: Tile) -> int:
    """Each expert's last tile may be nearly empty."""
    return pairs // tile["BM"] + min(experts, pairs)
