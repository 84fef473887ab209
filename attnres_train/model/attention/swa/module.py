"""Sliding-window attention. Shapes: S queries, L keys, B sequences, N heads, D head width, R slots of the ring."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnres_train.kernels.attention import attend_packed, repeat_heads
from attnres_train.kernels.cached_attention import attend_step
from attnres_train.kernels.documents import Documents
from attnres_train.model.attention.gqa.module import GQA, GQACache
from attnres_train.model.decoding import Decoding, Span

QUERIES = 512  # at a time, where the kernel needs a mask


class SWA(GQA):
    """Its time and memory grow with the window, and not with the square of the sequence."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, span: range | None = None) -> Tensor:
        window = self.options.window
        if span is None and q.is_cuda and q.dtype == torch.bfloat16:
            length, sequences = q.shape[:2]
            ends = torch.arange(sequences + 1, dtype=torch.int32, device=q.device) * length
            return attend_packed(q, k, v, documents.bounds if documents else ends, length, window - 1)
        stop = span.stop if span else len(k)
        return attend_window(q, k[:stop], v[:stop], window, documents)

    @torch.no_grad()
    def largest_logits(self, q: Tensor, k: Tensor, documents: Documents | None, span: range | None = None) -> Tensor:
        k = repeat_heads(k[: span.stop] if span else k, q.shape[2])
        largest = [
            torch.einsum("sbnd,lbnd->bnsl", queries, k[keys]).masked_fill_(~visible, -torch.inf).amax((0, 2, 3))
            for queries, keys, visible in _bands(q, len(k), self.options.window, documents)
        ]
        return torch.stack(largest).amax(0).float().mul(q.shape[-1] ** -0.5)

    def start_decoding(self, sequences: int) -> Decoding:
        return RingCache(self, sequences)


class RingCache(GQACache):
    """A KV cache of at most a window's slots. Position p lies in slot p modulo R."""

    def grow(self, slots: int) -> None:
        super().grow(min(slots, self.module.options.window))

    def attend(self, q: Tensor, entries: Tensor, span: Span) -> Tensor:
        size = self.slots.shape[2]
        if span.first is None or span.filled is None:
            self.write(entries, span._replace(positions=span.positions % size))
            k, v = self.slots.chunk(2, dim=-1)
            return attend_step(q[0], k, v, span.positions[0], q.shape[-1] ** -0.5).unsqueeze(0)
        earlier = torch.arange(max(0, span.first - size), span.first, device=q.device) % size
        k, v = torch.cat([self.up_to(size)[earlier], entries]).chunk(2, dim=-1)
        # Each slot takes the chunk's last token that belongs there. Padding must not push a prompt's tokens out.
        last = span.filled.unsqueeze(1) - 1
        newest = (last - (span.first + last - torch.arange(size, device=q.device)) % size)[:, None, :, None]
        taken = entries.permute(1, 2, 0, 3).gather(2, newest.clamp(min=0).expand_as(self.slots))
        self.slots.copy_(taken.where(newest >= 0, self.slots))
        return attend_window(q, k, v, self.module.options.window, None)


def attend_window(q: Tensor, k: Tensor, v: Tensor, window: int, documents: Documents | None) -> Tensor:
    """The queries [S, B, N, D] are those of the last positions of the keys and values."""
    outputs = []
    for queries, keys, visible in _bands(q, len(k), window, documents):
        inputs = queries, repeat_heads(k[keys], q.shape[2]), repeat_heads(v[keys], q.shape[2])
        by_head = [tensor.permute(1, 2, 0, 3) for tensor in inputs]
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]):
            outputs.append(scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], visible))
    return torch.cat(outputs, dim=2).permute(2, 0, 1, 3)


def _bands(q: Tensor, length: int, window: int, documents: Documents | None) -> Iterator[tuple[Tensor, slice, Tensor]]:
    """Some queries at a time, the keys that any of them sees, and which sees which: [B or 1, 1, S, L]."""
    positions = torch.arange(length, device=q.device)
    for first, queries in zip(range(length - len(q), length, QUERIES), q.split(QUERIES), strict=True):
        query_rows = slice(first, first + len(queries))
        keys = slice(max(0, first - window + 1), query_rows.stop)
        distance = positions[None, None, query_rows, None] - positions[keys]
        visible = (distance >= 0) & (distance < window)
        if documents:
            visible = visible & (documents.numbers[:, None, query_rows, None] == documents.numbers[:, None, None, keys])
        yield queries, keys, visible
