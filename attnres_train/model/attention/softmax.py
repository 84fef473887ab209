"""What GQA and MLA share. Shapes: S positions, B sequences, N heads, D head width."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from attnres_parallel.context import HeadExchange
from attnres_train.kernels.attention import largest_logits, repeat_heads
from attnres_train.kernels.cached_attention import attend_span, causal_parts
from attnres_train.kernels.max_logit import fused_largest_logits
from attnres_train.model.builder import Builder
from attnres_train.model.sublayer import Notes, Sequences


class SoftmaxAttention(nn.Module, ABC):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.name, self.config, self.groups, self.linear = name, build.model, build.groups, build.backend.linear
        self.attend = build.backend.attend
        self._largest_logits = fused_largest_logits if "fused_max_logit" in build.fast_paths else largest_logits
        self.heads = HeadExchange(
            self.groups.context, self.config.heads // self.groups.tensor.size(), self.linear.exchanges
        )
        shape = (self.config.hidden, self.config.heads * self.config.head_dim)
        self.out = build.matrices({f"{name}.out": shape}, split_axis=1)

    @property
    def own_heads(self) -> slice:
        """Those that this rank attends with."""
        count = self.config.heads // (self.groups.tensor.size() * self.heads.head_groups)
        first = (self.groups.tensor.rank() * self.heads.head_groups + self.heads.head_group) * count
        return slice(first, first + count)

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        if self.heads.lanes > 1:
            return self.output(self._attend_in_lanes(*self.project(rows, sequences.batch), sequences, notes))
        q, k, v = self.attention_inputs(rows, sequences.batch)
        if notes.wants_logits:
            notes.largest_logits[self] = self._largest_logits(q, k, sequences.documents)
        mixed = self.attend(q, k, v, sequences.documents)
        return self.output(self.heads.split_sequence(mixed) if self.heads.ranks > 1 else mixed)

    def attention_inputs(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values [S, B, N, D] of this rank's heads, over whole sequences."""
        q, k, v = self.project(rows, sequences)
        if self.heads.ranks > 1:
            q, k, v = self.heads.join_sequence([q, *self._for_every_rank(k, v)])
        return *self.position(q, k), v

    def output(self, mixed: Tensor) -> Tensor:
        """[S, B, N, D] -> this rank's rows."""
        return self.linear.scattered(mixed.flatten(2).flatten(0, 1), self.out, self.groups.tensor)

    def _attend_in_lanes(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        """With more context-parallel ranks than heads. A rank takes its heads' keys, and some of their queries."""
        positions = torch.arange(len(q), device=q.device) + self.groups.context.rank() * len(q)
        q, k = self.position(q, k, positions.unsqueeze(1))
        k, v = self.heads.join_sequence(self._for_every_rank(k, v))
        spans = list(zip(self.heads.deal_queries(q), self.heads.query_spans(len(k)), strict=True))
        if notes.wants_logits:
            parts = [part for own, span in spans for part in causal_parts(own, k, v, span, sequences.documents)]
            largest = [self._largest_logits(part.q, part.k, None) for part in parts]
            notes.largest_logits[self] = torch.stack(largest).amax(0)
        return self.heads.return_outputs(
            torch.stack([attend_span(own, k, v, span, sequences.documents) for own, span in spans])
        )

    def _for_every_rank(self, k: Tensor, v: Tensor) -> list[Tensor]:
        heads = math.lcm(k.shape[2], self.heads.head_groups)  # every group needs a key head
        return [self.heads.for_every_lane(repeat_heads(tensor, heads)) for tensor in (k, v)]

    @abstractmethod
    def project(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [S, B, N, D]."""

    @abstractmethod
    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last changes to queries and keys. Without `positions` [S, B], they span whole sequences."""

    @abstractmethod
    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        """By which to multiply the rows of the named matrices, so as to scale each head's logits [N]."""
