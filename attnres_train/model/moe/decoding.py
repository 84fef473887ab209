"""The mixture of experts in generation: without the aux loss, and in a step with fixed shapes."""

from typing import Any

import torch
from torch import Tensor

from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.ops.token_dispatcher import count_by
from attnres_parallel.runtime.collectives import all_gather_sequence, reduce_scatter_sequence
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.decoding import Decoding, Span
from attnres_train.model.mlp.module import glu
from attnres_train.model.sublayer import Sequences


class MoEDecoding(Decoding):
    """Runs the experts of an `MoE`, which has no cache."""

    def __init__(self, moe: Any) -> None:
        self._moe = moe

    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        moe = self._moe
        if span.first is None:
            routed = _with_fixed_shapes(moe, hidden_states)
        else:
            choices, weights = moe.router.choose(hidden_states)
            counts = count_by(choices.flatten(), moe.options.experts)
            routed = moe.dispatch(
                moe.to_latent(hidden_states), choices, weights, counts, moe.local_experts, lambda: None
            )
        routed = moe.from_latent(routed)
        return routed + moe.shared(hidden_states, Sequences(1), AuxOutputs()) if moe.shared else routed


def _with_fixed_shapes(moe: Any, hidden_states: Tensor) -> Tensor:
    """Training's all-to-all asks the device for its sizes, which a CUDA graph cannot.

    A step has few rows, so every rank takes them all, and sends the choices of other ranks' experts to its own first
    expert with a weight of zero.
    """
    hidden_states = all_gather_sequence(hidden_states, moe.group)
    experts = len(moe.down)
    choices, weights = moe.router.choose(hidden_states)
    hidden_states = moe.to_latent(hidden_states)
    if moe.group.size() > 1:
        is_here = choices // experts == moe.group.rank()
        choices = choices % experts * is_here
        weights = weights * is_here
    if grouped_product_waits(hidden_states.device, hidden_states.dtype):
        summands = _through_every_expert(moe, hidden_states, choices, weights)
    else:
        ends = count_by(choices.flatten(), experts).cumsum(0, dtype=torch.int32)
        summands = moe.local_experts(hidden_states, weights, Permutation.by(choices), ends)
    return reduce_scatter_sequence(summands, moe.group)


def _through_every_expert(moe: Any, hidden_states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """It reads the weights of experts that no token chose, but takes two launches instead of two an expert."""
    by_expert = weights.new_zeros(len(hidden_states), len(moe.down)).scatter_add_(1, choices, weights).T.unsqueeze(2)
    gate_up = torch.bmm(hidden_states.expand(len(moe.down), -1, -1), moe.gate_up.mT)
    return torch.bmm(glu(gate_up, moe.config.situ) * by_expert, moe.down.mT).sum(0)


def grouped_product_waits(device: torch.device, dtype: torch.dtype) -> bool:
    """On most GPUs, and in float32 on all, torch reads the groups' sizes back and loops over them on the host."""
    return device.type == "cuda" and not (
        dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
