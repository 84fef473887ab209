"""Grouped-query attention with rotary positions."""

from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_train.model.attention.rotary import rotate, rotate_first_heads
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.builder import Builder


class GQA(SoftmaxAttention):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__(name, build)
        hidden, width = self.config.hidden, self.config.head_dim
        heads = {"q": self.config.heads, "k": self.config.key_heads, "v": self.config.key_heads}
        self.local_heads = [count // self.groups.tensor.size() for count in heads.values()]
        self.qkv = build.matrices({f"{name}.{part}": (n * width, hidden) for part, n in heads.items()}, split_axis=0)
        if self.config.qk_norm:
            self.q_norm, self.k_norm = build.gain(f"{name}.q_norm", width), build.gain(f"{name}.k_norm", width)

    def attention_inputs(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.qk_norm or self.groups.context.size() > 1:  # these come between projection and rotation
            return super().attention_inputs(rows, sequences)
        rotated = rotate_first_heads(self._by_head(rows, sequences), self.config.rope_base, sum(self.local_heads[:2]))
        q, k, v = rotated.split(self.local_heads, dim=2)
        return q, k, v

    def project(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._by_head(rows, sequences).split(self.local_heads, dim=2)
        return q, k, v

    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.config.qk_norm:
            q = rms_norm(q, q.shape[-1:], self.q_norm, self.config.norm_eps)
            k = rms_norm(k, k.shape[-1:], self.k_norm, self.config.norm_eps)
        return rotate(q, self.config.rope_base, positions), rotate(k, self.config.rope_base, positions)

    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        scales = logit_scales.repeat_interleave(self.config.head_dim)
        if self.config.key_heads < self.config.heads:  # a shared key also serves heads that need no clip
            return {f"{self.name}.q": scales}
        return dict.fromkeys([f"{self.name}.q", f"{self.name}.k"], scales.sqrt())

    def _by_head(self, rows: Tensor, sequences: int) -> Tensor:
        """[S, B, the queries', keys' and values' heads, D]."""
        projected = self.linear(rows, self.qkv, gather_over=self.groups.tensor)
        return projected.view(-1, sequences, sum(self.local_heads), self.config.head_dim)
