"""Softmax attention of some positions over all earlier ones: those in a cache, or on other ranks.

Shapes: S new positions, L all positions, B sequences, N heads, G key heads, D key width, V value width.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from attnres_train.kernels.attention import repeat_heads
from attnres_train.kernels.documents import Documents

_MASKED_QUERIES = 512  # at a time on a CPU, whose kernel needs the [S, L] mask in memory
# Sized for each call: its constructor reserves host memory for the whole mask, and fails under a dispatch mode.
_MASK = causal_lower_right(0, 0)


def attend_chunk(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal. The queries [S, B, N, D] are those of the last positions of the keys [L, B, G, D] and values."""
    width = v.shape[-1]
    if width < q.shape[-1]:  # the flash kernels want equal widths
        v = pad(v, (0, q.shape[-1] - width))
    if q.dtype == torch.float32:  # CUDA's only fused kernel for it cannot share key heads
        k = repeat_heads(k, q.shape[2])
        v = repeat_heads(v, q.shape[2])
    outputs = []
    seen = len(k) - len(q)
    for queries in q.split(_MASKED_QUERIES if q.is_cpu else len(q)):
        seen += len(queries)
        outputs.append(_attend_last(queries, k[:seen], v[:seen])[..., :width])
    return torch.cat(outputs)


class CausalPart(NamedTuple):
    """The arguments of `attend_chunk`, and the first sequence that they are from."""

    q: Tensor
    k: Tensor
    v: Tensor
    sequence: int


def attend_span(q: Tensor, k: Tensor, v: Tensor, span: range, documents: Documents | None) -> Tensor:
    """Causal, for the queries at the positions of `span`. The keys and values are those of whole sequences."""
    by_sequence = groupby(causal_parts(q, k, v, span, documents), key=lambda part: part.sequence)
    return torch.cat([torch.cat([attend_chunk(*part[:3]) for part in parts]) for _, parts in by_sequence], dim=1)


def causal_parts(q: Tensor, k: Tensor, v: Tensor, span: range, documents: Documents | None) -> Iterator[CausalPart]:
    """Of `attend_span`: one, or one for each document that has some of the queries."""
    if documents is None:
        yield CausalPart(q, k[: span.stop], v[: span.stop], 0)
        return
    for first, end in pairwise(documents.host_bounds.tolist()):
        sequence, start = divmod(first, len(k))
        stop = min(start + end - first, span.stop)
        one_sequence = slice(sequence, sequence + 1)
        if max(start, span.start) < stop:
            queries = q[max(0, start - span.start) : stop - span.start, one_sequence]
            yield CausalPart(queries, k[start:stop, one_sequence], v[start:stop, one_sequence], sequence)


def attend_step(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float) -> Tensor:
    """One query [B, N, D] a sequence, over the slots of k [B, G, L, D] and v up to its position [B]. Gives [B, N, V].

    Two products and a softmax. The heads that share a key are the rows of one GEMM, so the cache is read once,
    and unlike SDPA's masked kernels the scores are spread over the device even for a single sequence.
    """
    sequences, key_heads, slots, width = k.shape
    scores = _wide_product(q.reshape(sequences * key_heads, -1, width), k.flatten(0, 1).mT) * scale
    unwritten = torch.arange(slots, device=q.device) > positions.view(-1, 1, 1)
    weights = scores.view(sequences, -1, slots).masked_fill(unwritten, -torch.inf).softmax(-1).to(v.dtype)
    return torch.bmm(weights.view(scores.shape), v.flatten(0, 1)).view(sequences, -1, v.shape[-1])


def _attend_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    _MASK.seq_len_q = len(q)
    _MASK.seq_len_kv = len(k)
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
    # Not cuDNN, which builds a plan for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        mixed = scaled_dot_product_attention(q, k, v, _MASK, enable_gqa=q.shape[1] != k.shape[1])
    return mixed.permute(2, 0, 1, 3)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, as inside a fused kernel: bf16 would move a logit of 20 by up to 0.06."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
