"""Multi-head latent attention (DeepSeek-V2): keys and values come from one narrow latent.

A head's key is its own part followed by a part that all heads share. Only the shared part can carry positions.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_parallel.runtime.collectives import all_gather_sequence
from attnres_parallel.runtime.fusion import fusable
from attnres_train.kernels.cached_attention import attend_chunk, attend_step
from attnres_train.model.attention.rotary import rotate
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.decoding import Decoding, KVCache, Span
from attnres_train.model.sublayer import Sequences

_LATENT_EPS = 1e-6  # as in Hugging Face's models, whatever their other norms use


class MLA(SoftmaxAttention):
    """Training expands the latent into every head's keys and values."""

    q_down: Tensor
    q_norm: Tensor
    q: Tensor
    down: Tensor
    latent_norm: Tensor
    up: Tensor
    gate: Tensor

    @property
    def widths(self) -> list[int]:
        """The widths of a key's own part and of its shared one."""
        return [self.config.head_dim, self.options.shared_key_dim]

    def start_decoding(self, sequences: int) -> Decoding:
        return MLACache(self, sequences)

    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        return self.output(self.gated(self.mix(hidden_states, sequences, aux), hidden_states))

    def gated(self, mixed: Tensor, hidden_states: Tensor) -> Tensor:
        """Applies the output gate, if there is one, to the heads' outputs [S, B, N, D]."""
        if not self.options.output_gate:
            return mixed
        return _gated(mixed, self.linear(hidden_states, self.gate, gather_over=self.groups.tp).view(mixed.shape))

    def project(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        q, latent, shared_key = self.compress(hidden_states, sequences)
        group = self.groups.tp
        heads = q.shape[2]
        head_width, shared = self.widths
        k, v = self.linear(latent, self.up, gather_over=group).view(-1, sequences, 2, heads, head_width).unbind(2)
        # The gather's backward pass sums the shared key's gradient over all ranks' heads.
        shared_key = all_gather_sequence(shared_key, group).reshape(-1, sequences, 1, shared)
        return q, torch.cat([k, shared_key.expand(-1, -1, heads, -1)], dim=-1), v

    def compress(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [S, B, N, D], and the latent and the shared key of this rank's rows."""
        group = self.groups.tp
        rank = self.options.kv_rank
        head_width, shared = self.widths
        heads = self.config.heads // group.size()
        q_input = hidden_states
        if self.options.q_rank:
            q_input = rms_norm(self.linear(hidden_states, self.q_down), self.q_norm.shape, self.q_norm, _LATENT_EPS)
        q = self.linear(q_input, self.q, gather_over=group).view(-1, sequences, heads, head_width + shared)
        latent, shared_key = self.linear(hidden_states, self.down).split([rank, shared], dim=1)
        return q, rms_norm(latent, (rank,), self.latent_norm, _LATENT_EPS), shared_key

    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Only the last channels change, so `k` may as well be a latent followed by the shared key."""
        if not self.options.rope:
            return q, k
        if (factor := self.config.rope_scaling.mla_logit_factor) != 1:
            q = q * factor
        return self._rotate_shared(q, positions), self._rotate_shared(k, positions)

    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        """As in Kimi K2: the shared key stays, so the query part that meets it takes the whole factor."""
        scales = logit_scales.unsqueeze(1)
        head_width, shared = self.widths
        halves = scales.sqrt().expand(-1, head_width)
        q_scales = torch.cat([halves, scales.expand(-1, shared)], dim=1)
        return {f"{self.name}.q": q_scales.flatten(), f"{self.name}.k_up": halves.flatten()}

    def _rotate_shared(self, tensor: Tensor, positions: Tensor | None) -> Tensor:
        unshared, shared = tensor.split([tensor.shape[-1] - self.widths[1], self.widths[1]], dim=-1)
        if self.options.interleaved:  # queries and keys are reordered alike, so nothing need be put back
            shared = shared.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return torch.cat([unshared, rotate(shared, self.config.rope, positions)], dim=-1)


@fusable()
def _gated(mixed: Tensor, gate: Tensor) -> Tensor:
    return gate.sigmoid() * mixed


class MLACache(KVCache):
    """Each slot is the latent and then the shared key. All heads read it, so every rank holds all of it."""

    def __init__(self, module: MLA, sequences: int) -> None:
        self.module = module
        self.rank = module.options.kv_rank
        self.slots = module.out.new_zeros(sequences, 1, 0, self.rank + module.widths[1])

    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        q, *compressed = self.module.compress(hidden_states, 1)
        entries = all_gather_sequence(torch.cat(compressed, dim=1), self.module.groups.tp)[:, None, None]
        q, entries = self.module.position(span.fold(q), span.fold(entries), span.positions)
        self.write(entries, span)
        mixed = self._absorbed(q[0], span.positions[0]) if span.first is None else self._expanded(q, span.first)
        return self.module.output(self.module.gated(span.unfold(mixed), hidden_states))

    def _expanded(self, q: Tensor, first: int) -> Tensor:
        """Many queries repay making every head's keys and values again, which are narrower than the latent."""
        heads = q.shape[2]
        head_width, shared = self.module.widths
        latent, shared_key = self.up_to(first + len(q)).split([self.rank, shared], dim=-1)
        k, v = (latent.flatten(0, 2) @ self.module.up.T).view(*latent.shape[:2], 2, heads, head_width).unbind(2)
        return attend_chunk(q, torch.cat([k, shared_key.expand(-1, -1, heads, -1)], dim=-1), v)

    def _absorbed(self, q: Tensor, positions: Tensor) -> Tensor:
        """One query [B, N, D] goes into the latent's space instead, and its result comes back out."""
        unshared, shared = q.split(self.module.widths, dim=-1)
        k_up, v_up = self.module.up.view(2, q.shape[1], -1, self.rank)  # each [N, D, R]
        absorbed = torch.cat([torch.bmm(unshared.transpose(0, 1), k_up).transpose(0, 1), shared], dim=-1)
        latent = attend_step(absorbed, self.slots, self.slots[..., : self.rank], positions, q.shape[-1] ** -0.5)
        return torch.bmm(latent.transpose(0, 1), v_up.mT).transpose(0, 1).unsqueeze(0)
