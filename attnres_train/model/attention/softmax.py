"""What GQA and MLA share. Shapes: S positions, B sequences, N heads, D head width."""

import math
from abc import ABC, abstractmethod

from torch import Tensor, nn

from attnres_parallel.collectives import scatter_row_sums, split_heads_join_sequence, split_sequence_join_heads
from attnres_train.kernels.attention import largest_logits, repeat_heads
from attnres_train.kernels.max_logit import fused_largest_logits
from attnres_train.model.builder import Builder
from attnres_train.model.sublayer import Notes, Sequences


class SoftmaxAttention(nn.Module, ABC):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.name, self.config, self.groups, self.linear = name, build.model, build.groups, build.backend.linear
        self.attend = build.backend.attend
        self._largest_logits = fused_largest_logits if "fused_max_logit" in build.fast_paths else largest_logits
        shape = (self.config.hidden, self.config.heads * self.config.head_dim)
        self.out = build.matrices({f"{name}.out": shape}, split_axis=1)

    @property
    def own_heads(self) -> slice:
        """Those that this rank attends with."""
        tensor, context = self.groups.tensor, self.groups.context
        count = self.config.heads // (tensor.size() * context.size())
        first = (tensor.rank() * context.size() + context.rank()) * count
        return slice(first, first + count)

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        context = self.groups.context
        q, k, v = self.attention_inputs(rows, sequences.batch)
        if notes.wants_logits:
            notes.largest_logits[self] = self._largest_logits(q, k, sequences.documents)
        mixed = self.attend(q, k, v, sequences.documents)
        if context.size() > 1:
            mixed = split_sequence_join_heads(mixed, context)
        return self.output(mixed)

    def attention_inputs(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values [S, B, N, D] of this rank's heads, over whole sequences."""
        context = self.groups.context
        q, k, v = self.project(rows, sequences)
        if context.size() > 1:
            heads = math.lcm(k.shape[2], context.size())  # every rank needs a key head
            q, k, v = split_heads_join_sequence([q, repeat_heads(k, heads), repeat_heads(v, heads)], context)
        return *self.position(q, k), v

    def output(self, mixed: Tensor) -> Tensor:
        """[S, B, N, D] -> this rank's rows."""
        return scatter_row_sums(self.linear(mixed.flatten(2).flatten(0, 1), self.out), self.groups.tensor)

    @abstractmethod
    def project(self, rows: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [S, B, N, D]."""

    @abstractmethod
    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last changes to queries and keys. Without `positions` [S, B], they span whole sequences."""

    @abstractmethod
    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        """By which to multiply the rows of the named matrices, so as to scale each head's logits [N]."""
