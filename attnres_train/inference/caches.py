"""What each kind of attention remembers, around the projections of its training module.

Shapes: S new positions, L slots, B sequences, N heads, G key heads, D head width, R latent width, C channels.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from attnres_parallel.collectives import gather_rows
from attnres_train.inference.span import Span
from attnres_train.kernels.cached_attention import attend_chunk, attend_step
from attnres_train.model.attention.gqa import GQA
from attnres_train.model.attention.kda import KDA
from attnres_train.model.attention.mla import MLA

_NO_DECAY = -1e4  # its softplus is zero


class Cache(ABC):
    """A step must write in place and never wait for the device, so that a CUDA graph can replay it."""

    @abstractmethod
    def __call__(self, rows: Tensor, span: Span) -> Tensor:
        """The sublayer's output for this rank's rows, which the cache then includes."""

    @abstractmethod
    def grow(self, slots: int) -> None:
        """Makes room for this many positions of each sequence."""


class _SlotCache(Cache):
    """A slot for each position. Those of a prompt's padding are hidden until decoding overwrites them."""

    slots: Tensor  # [B, G, L, width]

    def grow(self, slots: int) -> None:
        self.slots = pad(self.slots, (0, 0, 0, slots - self.slots.shape[2]))

    def write(self, entries: Tensor, span: Span) -> None:
        """`entries` is [S, B, G, width]."""
        entries = entries.permute(1, 2, 0, 3)
        self.slots.scatter_(2, span.positions.T[:, None, :, None].expand_as(entries), entries)

    def up_to(self, stop: int) -> Tensor:
        """[stop, B, G, width]."""
        return self.slots[:, :, :stop].permute(2, 0, 1, 3)


class GQACache(_SlotCache):
    """Each slot is a key and then a value."""

    def __init__(self, module: GQA, sequences: int) -> None:
        self.module = module
        self.slots = module.out.new_zeros(sequences, module.local_heads[1], 0, 2 * module.config.head_dim)

    def __call__(self, rows: Tensor, span: Span) -> Tensor:
        q, k, v = map(span.fold, self.module.project(rows, 1))
        q, k = self.module.position(q, k, span.positions)
        self.write(torch.cat([k, v], dim=-1), span)
        if span.first is None:
            k, v = self.slots.chunk(2, dim=-1)
            mixed = attend_step(q[0], k, v, span.positions[0], q.shape[-1] ** -0.5).unsqueeze(0)
        else:
            mixed = attend_chunk(q, *self.up_to(span.first + len(q)).chunk(2, dim=-1))
        return self.module.output(span.unfold(mixed))


class MLACache(_SlotCache):
    """Each slot is the latent and then the shared key. All heads read it, so every rank holds all of it."""

    def __init__(self, module: MLA, sequences: int) -> None:
        self.module, self.rank = module, module.config.mla.kv_rank
        self.slots = module.out.new_zeros(sequences, 1, 0, self.rank + module.widths[1])

    def __call__(self, rows: Tensor, span: Span) -> Tensor:
        q, *compressed = self.module.compress(rows, 1)
        entries = gather_rows(torch.cat(compressed, dim=1), self.module.groups.tensor)[:, None, None]
        q, entries = self.module.position(span.fold(q), span.fold(entries), span.positions)
        self.write(entries, span)
        mixed = self._absorbed(q[0], span.positions[0]) if span.first is None else self._expanded(q, span.first)
        return self.module.output(span.unfold(mixed))

    def _expanded(self, q: Tensor, first: int) -> Tensor:
        """Many queries repay making every head's keys and values again, which are narrower than the latent."""
        heads, (own, shared) = q.shape[2], self.module.widths
        latent, shared_key = self.up_to(first + len(q)).split([self.rank, shared], dim=-1)
        k, v = (latent.flatten(0, 2) @ self.module.up.T).view(*latent.shape[:2], 2, heads, own).unbind(2)
        return attend_chunk(q, torch.cat([k, shared_key.expand(-1, -1, heads, -1)], dim=-1), v)

    def _absorbed(self, q: Tensor, positions: Tensor) -> Tensor:
        """One query [B, N, D] goes into the latent's space instead, and its result comes back out."""
        own, shared = q.split(self.module.widths, dim=-1)
        k_up, v_up = self.module.up.view(2, q.shape[1], -1, self.rank)  # each [N, D, R]
        absorbed = torch.cat([torch.bmm(own.transpose(0, 1), k_up).transpose(0, 1), shared], dim=-1)
        latent = attend_step(absorbed, self.slots, self.slots[..., : self.rank], positions, q.shape[-1] ** -0.5)
        return torch.bmm(latent.transpose(0, 1), v_up.mT).transpose(0, 1).unsqueeze(0)


class KDACache(Cache):
    def __init__(self, module: KDA, sequences: int) -> None:
        self.module, width, (channels, taps) = module, module.config.head_dim, module.convolution.shape
        self.state = module.out.new_zeros(sequences, len(module.log_rate), width, width, dtype=torch.float32)
        self.tail = module.out.new_zeros(sequences, taps - 1, channels)  # the convolution's last inputs
        self._gate = module.log_rate.float(), module.decay_bias.float()

    def grow(self, slots: int) -> None:
        """Its size does not depend on the length."""

    def __call__(self, rows: Tensor, span: Span) -> Tensor:
        module, kept = self.module, self.tail.shape[1]
        inputs, gate_latent = module.project(rows, 1)
        *qkv, decay, beta = (span.fold(part).transpose(0, 1) for part in inputs)
        window = torch.cat([self.tail, torch.cat(qkv, dim=2).flatten(2)], dim=1)  # [B, kept + S, C]
        beta = beta.squeeze(-1).float().sigmoid()
        if span.filled is None:
            convolved = silu((window.float() * module.convolution.T).sum(1, keepdim=True)).to(window.dtype)
            scan, tail = module.kernels.step, window[:, 1:]
        else:
            convolved = module.kernels.convolve(window, module.convolution, None)[:, kept:]
            # Padding neither decays the state nor writes to it, and the tail ends before it.
            filled = span.filled.view(-1, 1, 1)
            is_padding = torch.arange(beta.shape[1], device=rows.device).unsqueeze(1) >= filled
            decay, beta = decay.masked_fill(is_padding.unsqueeze(-1), _NO_DECAY), beta.masked_fill(is_padding, 0.0)
            last = filled + torch.arange(kept, device=rows.device).unsqueeze(1)
            scan, tail = module.kernels.resume, window.gather(1, last.expand_as(self.tail))
        q, k, v = convolved.unflatten(2, (3, *decay.shape[2:])).unbind(2)
        mixed, state = scan(self.state, q, k, v, decay, beta, *self._gate)
        self.state.copy_(state)
        self.tail.copy_(tail)
        return module.output(span.unfold(mixed.transpose(0, 1)), gate_latent)


def cache_for(sublayer: nn.Module, sequences: int) -> Cache | None:
    """None for a sublayer that treats each token alone."""
    match sublayer:
        case GQA():
            return GQACache(sublayer, sequences)
        case MLA():
            return MLACache(sublayer, sequences)
        case KDA():
            return KDACache(sublayer, sequences)
    return None
