"""KDA's short convolution and its scan: fla-core's kernels for bf16 on CUDA, and a chunked PyTorch form.

A head's state M [D, D] follows  M <- diag(exp(g)) M;  M <- M + beta k (v - M^T k)^T;  output M^T q / sqrt(D),
with q and k of unit length and g = -exp(log_rate) softplus(decay + bias), or with a lower bound
g = lower_bound sigmoid(exp(log_rate) (decay + bias)).
Shapes: B sequences, S positions, N heads, D head width, C positions in a chunk.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from attnres_parallel.runtime.errors import require
from attnres_train.kernels.documents import Documents

CHUNK = 16  # the PyTorch form holds C decays for every channel
_UNIT_EPS = 1e-6


class DeltaRule(NamedTuple):
    """One set of KDA's kernels: plain PyTorch, or fla-core's."""

    name: str
    convolve: Callable[[Tensor, Tensor, Documents | None], Tensor]
    scan: Callable[..., Tensor]
    resume: Callable[..., tuple[Tensor, Tensor]]
    step: Callable[..., tuple[Tensor, Tensor]]


def choose_delta_rule(device: torch.device, dtype: torch.dtype, lower_bound: float | None = None) -> DeltaRule:
    def bounded(*kernels: Callable[..., Any]) -> list[Callable[..., Any]]:
        return [partial(kernel, lower_bound=lower_bound) for kernel in kernels]

    # fla-core multiplies float32 as TF32, and `train.dtype=float32` promises float32 everywhere.
    if device.type != "cuda" or dtype == torch.float32:
        return DeltaRule("torch", convolve, *bounded(scan, resume, step))
    require(find_spec("fla"), "model.attention has kda, which needs fla-core on a GPU. Install it.")
    return DeltaRule("fla-core", _fla_convolve, *bounded(_fla_scan, _fla_resume, _fla_step))


def convolve(rows: Tensor, weight: Tensor, documents: Documents | None) -> Tensor:
    """Causal, channel by channel, then SiLU. [B, S, channels] x [channels, taps]; the last tap is the present."""
    total = rows * weight[:, -1]
    positions = rows.shape[1]
    for lag in range(1, min(weight.shape[1], positions)):
        earlier = rows[:, :-lag]
        if documents:
            earlier = earlier * (documents.numbers[:, :-lag] == documents.numbers[:, lag:]).unsqueeze(-1)
        total = total.addcmul(pad(earlier, (0, 0, lag, 0)), weight[:, -1 - lag])
    return silu(total)


def scan(*arguments: Any, lower_bound: float | None = None) -> Tensor:
    """From an empty state. Takes the inputs of `resume`, and then the documents or None."""
    *inputs, documents = arguments
    sequences, _, heads, width = inputs[0].shape
    state = inputs[0].new_zeros(sequences, heads, width, inputs[2].shape[3])
    return resume(state, *inputs, documents=documents, lower_bound=lower_bound)[0]


def resume(
    state: Tensor, *inputs: Tensor, documents: Documents | None = None, lower_bound: float | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, and the state [B, N, D, D] after them.

    The inputs are q, k, v and decay [B, S, N, D], beta [B, S, N], log_rate [N] and bias [N x D]. The columns of v
    are independent, so it may have only some of them.
    """
    q = inputs[0]
    numbers = documents.numbers if documents else torch.zeros(q.shape[:2], device=q.device)
    prepared = _prepare(*inputs, lower_bound=lower_bound)
    chunks = zip(*(part.split(CHUNK, dim=2) for part in prepared), strict=True)

    state = state.to(prepared[0].dtype)
    outputs = []
    previous = numbers[:, :1]
    for chunk, chunk_numbers in zip(chunks, numbers.split(CHUNK, dim=1), strict=True):
        output, state = _chunk(state, *chunk, numbers=chunk_numbers, previous=previous)
        outputs.append(output)
        previous = chunk_numbers[:, -1:]
    return torch.cat(outputs, dim=2).transpose(1, 2).to(q.dtype), state


def step(state: Tensor, *inputs: Tensor, lower_bound: float | None = None) -> tuple[Tensor, Tensor]:
    """`resume` for one position."""
    q, k, v, g, beta = _prepare(*inputs, lower_bound=lower_bound)
    state = state * g.exp().mT
    state = state.addcmul(k.mT, beta * (v - k @ state))
    return (q @ state).transpose(1, 2).to(inputs[0].dtype), state


def _prepare(*inputs: Tensor, lower_bound: float | None) -> list[Tensor]:
    """The recurrence's q, k, v, g and beta, as [B, N, S, D] and in float32 at least."""
    q, k, v, decay, beta, log_rate, bias = inputs
    wide = torch.promote_types(q.dtype, torch.float32)
    heads, width = q.shape[2:]
    rate, shifted = log_rate.exp().unsqueeze(-1), decay.to(wide) + bias.view(heads, width)
    g = -rate * softplus(shifted) if lower_bound is None else lower_bound * (rate * shifted).sigmoid()
    parts = [_unit(q.to(wide)) * width**-0.5, _unit(k.to(wide)), v.to(wide), g, beta.to(wide).unsqueeze(-1)]
    return [part.transpose(1, 2) for part in parts]


def _chunk(state: Tensor, *inputs: Tensor, numbers: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs are [B, N, C, D]. Within a chunk, the writes to the state solve one triangular system."""
    q, k, v, g, beta = inputs
    elapsed = g.cumsum(2)
    sees = (numbers.unsqueeze(2) == numbers.unsqueeze(1)).tril()[:, None, :, :, None]
    # Differences, never a quotient of exponentials: a chunk's decay can be far beyond float32's range.
    decayed_keys = (elapsed.unsqueeze(3) - elapsed.unsqueeze(2)).masked_fill(~sees, -torch.inf).exp() * k.unsqueeze(2)
    inherited = elapsed.exp() * (numbers == previous)[:, None, :, None]

    key_scores, query_scores = (decayed_keys @ torch.stack([k, q], dim=-1)).unbind(-1)  # [B, N, C, C]
    targets = beta * (v - (k * inherited) @ state)
    writes = torch.linalg.solve_triangular((beta * key_scores).tril(-1), targets, upper=False, unitriangular=True)
    outputs = (q * inherited) @ state + query_scores @ writes
    return outputs, inherited[:, :, -1, :, None] * state + decayed_keys[:, :, -1].mT @ writes


def _unit(tensor: Tensor) -> Tensor:
    return tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + _UNIT_EPS)


def _fla_convolve(rows: Tensor, weight: Tensor, documents: Documents | None) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    (packed,), bounds = _for_fla([rows], documents)
    output: Tensor = causal_conv1d(packed, weight, activation="silu", **bounds)[0]
    return output.view(rows.shape)


def _fla_scan(*arguments: Any, lower_bound: float | None = None) -> Tensor:
    """Takes the arguments of `scan`. A bounded decay lets `safe_gate` compute all of a chunk on tensor cores."""
    from fla.ops.kda import chunk_kda

    *inputs, log_rate, bias, documents = arguments
    packed, bounds = _for_fla(inputs, documents)
    options = _fla_options(log_rate, bias, lower_bound)
    output: Tensor = chunk_kda(*packed, **options, safe_gate=lower_bound is not None, **bounds)[0]
    return output.view(inputs[2].shape)


def _fla_resume(state: Tensor, *inputs: Tensor, lower_bound: float | None) -> tuple[Tensor, Tensor]:
    from fla.ops.kda import chunk_kda

    return _fla_with_state(partial(chunk_kda, safe_gate=lower_bound is not None), lower_bound, state, *inputs)


def _fla_step(state: Tensor, *inputs: Tensor, lower_bound: float | None) -> tuple[Tensor, Tensor]:
    from fla.ops.kda import fused_recurrent_kda

    return _fla_with_state(fused_recurrent_kda, lower_bound, state, *inputs)


def _fla_with_state(kernel: Any, lower_bound: float | None, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    *by_position, log_rate, bias = (tensor.contiguous() for tensor in inputs)
    options = _fla_options(log_rate, bias, lower_bound)
    output, state = kernel(*by_position, **options, initial_state=state, output_final_state=True)
    return output, state


def _fla_options(log_rate: Tensor, bias: Tensor, lower_bound: float | None) -> dict[str, Any]:
    gate = {"use_gate_in_kernel": True, "A_log": log_rate, "dt_bias": bias, "lower_bound": lower_bound}
    return {"use_qk_l2norm_in_kernel": True, **gate}


def _for_fla(tensors: list[Tensor], documents: Documents | None) -> tuple[list[Tensor], dict[str, Tensor]]:
    """It takes documents as one long sequence and their bounds."""
    tensors = [tensor.contiguous() for tensor in tensors]
    if documents is None:
        return tensors, {}
    bounds = {"cu_seqlens": documents.bounds, "cu_seqlens_cpu": documents.host_bounds}
    return [tensor.flatten(0, 1).unsqueeze(0) for tensor in tensors], bounds
