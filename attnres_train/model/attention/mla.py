"""Multi-head latent attention (DeepSeek-V2): keys and values come from one narrow latent.

A head's key is its own part followed by a part that all heads share. Only the shared part can carry positions.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_parallel.collectives import gather_rows
from attnres_train.model.attention.rotary import rotate
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.builder import Builder

_LATENT_EPS = 1e-6  # as in Hugging Face's models, whatever their other norms use


class MLA(SoftmaxAttention):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__(name, build)
        model, rank = self.config, self.config.mla.kv_rank
        self.widths = [model.head_dim, model.mla.shared_key_dim]
        self.q = build.matrices({f"{name}.q": (model.heads * sum(self.widths), model.hidden)}, split_axis=0)
        self.down = build.matrices(
            {f"{name}.kv_down": (rank, model.hidden), f"{name}.k_shared": (self.widths[1], model.hidden)}
        )
        self.latent_norm = build.gain(f"{name}.kv_norm", rank)
        self.up = build.matrices(
            {f"{name}.{part}_up": (model.heads * model.head_dim, rank) for part in "kv"}, split_axis=0
        )

    def project(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        q, latent, shared_key = self.compress(rows, sequences)
        group, heads, (own, shared) = self.groups.tensor, q.shape[2], self.widths
        k, v = self.linear(latent, self.up, gather_over=group).view(-1, sequences, 2, heads, own).unbind(2)
        # The gather's backward pass sums the shared key's gradient over all ranks' heads.
        shared_key = gather_rows(shared_key, group).reshape(-1, sequences, 1, shared)
        return q, torch.cat([k, shared_key.expand(-1, -1, heads, -1)], dim=-1), v

    def compress(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [S, B, N, D], and the latent and the shared key of this rank's rows."""
        group, rank, (own, shared) = self.groups.tensor, self.config.mla.kv_rank, self.widths
        heads = self.config.heads // group.size()
        q = self.linear(rows, self.q, gather_over=group).view(-1, sequences, heads, own + shared)
        latent, shared_key = self.linear(rows, self.down).split([rank, shared], dim=1)
        return q, rms_norm(latent, (rank,), self.latent_norm, _LATENT_EPS), shared_key

    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Only the last channels change, so `k` may as well be a latent followed by the shared key."""
        if not self.config.mla.rope:
            return q, k
        return self._rotate_shared(q, positions), self._rotate_shared(k, positions)

    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        """As in Kimi K2: the shared key stays, so the query part that meets it takes the whole factor."""
        scales, (own, shared) = logit_scales.unsqueeze(1), self.widths
        halves = scales.sqrt().expand(-1, own)
        q_scales = torch.cat([halves, scales.expand(-1, shared)], dim=1)
        return {f"{self.name}.q": q_scales.flatten(), f"{self.name}.k_up": halves.flatten()}

    def _rotate_shared(self, tensor: Tensor, positions: Tensor | None) -> Tensor:
        own, shared = tensor.split([tensor.shape[-1] - self.widths[1], self.widths[1]], dim=-1)
        return torch.cat([own, rotate(shared, self.config.rope_base, positions)], dim=-1)
