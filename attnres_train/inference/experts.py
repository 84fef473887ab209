"""The mixture of experts, without the balance loss and the exchange that it needs."""

import torch
from torch import Tensor

from attnres_parallel.collectives import gather_rows, scatter_row_sums
from attnres_parallel.dispatch import Sorting, dispatch
from attnres_train.model.moe import MoE
from attnres_train.model.sublayer import Notes, Sequences


def run_experts(moe: MoE, rows: Tensor, is_step: bool) -> Tensor:
    if is_step and moe.group.size() > 1:
        routed = _with_fixed_shapes(moe, rows)
    else:
        choices, weights = moe.router.choose(rows)
        counts = _count(choices, moe.router.config.experts)
        routed = dispatch(rows, choices, weights, counts, moe.local_experts, moe.group)
    return routed + moe.shared(rows, Sequences(1), Notes()) if moe.shared else routed


def _with_fixed_shapes(moe: MoE, rows: Tensor) -> Tensor:
    """Training's all-to-all asks the device for its sizes, which a CUDA graph cannot.

    A step has few rows, so every rank takes them all, and sends the choices of other ranks' experts to its own first
    expert with a weight of zero.
    """
    rows, experts = gather_rows(rows, moe.group), len(moe.down)
    choices, weights = moe.router.choose(rows)
    is_here = choices // experts == moe.group.rank()
    choices = choices % experts * is_here
    ends = _count(choices, experts).cumsum(0, dtype=torch.int32)
    return scatter_row_sums(moe.local_experts(rows, weights * is_here, Sorting.by(choices), ends), moe.group)


def _count(choices: Tensor, experts: int) -> Tensor:
    flat = choices.flatten()
    return flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
