"""The mixture of experts, without the balance loss and the exchange that it needs."""

import torch
from torch import Tensor

from attnres_parallel.collectives import gather_rows, scatter_row_sums
from attnres_parallel.sorting import Sorting
from attnres_train.backend.fast_paths import grouped_product_waits
from attnres_train.model.mlp import swiglu
from attnres_train.model.moe import MoE
from attnres_train.model.sublayer import Notes, Sequences


def run_experts(moe: MoE, rows: Tensor, is_step: bool) -> Tensor:
    if is_step:
        routed = _with_fixed_shapes(moe, rows)
    else:
        choices, weights = moe.router.choose(rows)
        counts = _count(choices, moe.router.config.experts)
        routed = moe.dispatch(rows, choices, weights, counts, moe.local_experts, lambda: None)
    return routed + moe.shared(rows, Sequences(1), Notes()) if moe.shared else routed


def _with_fixed_shapes(moe: MoE, rows: Tensor) -> Tensor:
    """Training's all-to-all asks the device for its sizes, which a CUDA graph cannot.

    A step has few rows, so every rank takes them all, and sends the choices of other ranks' experts to its own first
    expert with a weight of zero.
    """
    rows, experts = gather_rows(rows, moe.group), len(moe.down)
    choices, weights = moe.router.choose(rows)
    if moe.group.size() > 1:
        is_here = choices // experts == moe.group.rank()
        choices, weights = choices % experts * is_here, weights * is_here
    if grouped_product_waits(rows.device, rows.dtype):
        summands = _through_every_expert(moe, rows, choices, weights)
    else:
        ends = _count(choices, experts).cumsum(0, dtype=torch.int32)
        summands = moe.local_experts(rows, weights, Sorting.by(choices), ends)
    return scatter_row_sums(summands, moe.group)


def _through_every_expert(moe: MoE, rows: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """It reads the weights of experts that no token chose, but takes two launches instead of two an expert."""
    by_expert = weights.new_zeros(len(rows), len(moe.down)).scatter_add_(1, choices, weights).T.unsqueeze(2)
    gate_up = torch.bmm(rows.expand(len(moe.down), -1, -1), moe.gate_up.mT)
    return torch.bmm(swiglu(gate_up) * by_expert, moe.down.mT).sum(0)


def _count(choices: Tensor, experts: int) -> Tensor:
    flat = choices.flatten()
    return flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
