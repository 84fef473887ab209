"""What all kinds of softmax attention share. Shapes: S positions, B sequences, N heads, D head width."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from attnres_parallel.ops.ulysses import Ulysses
from attnres_train.kernels.attention import largest_logits, repeat_heads
from attnres_train.kernels.cached_attention import attend_span, causal_parts
from attnres_train.kernels.documents import Documents
from attnres_train.kernels.max_logit import fused_largest_logits
from attnres_train.model.attention.qk_clip import QKClip
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.sublayer import Sequences, Sublayer


class SoftmaxAttention(Sublayer):
    """Causal softmax attention under tensor and context parallelism. A subclass makes the queries, keys and values."""

    out: Tensor

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__(name, spec, build)
        self.update_hook = QKClip if build.qk_clip else None
        self._attend = build.backend.attend
        self._largest_logits = fused_largest_logits if "fused_max_logit" in build.fast_paths else largest_logits
        self.heads = Ulysses(self.groups.cp, self.config.heads // self.groups.tp.size(), self.linear.collectives)

    @property
    def own_heads(self) -> slice:
        """The heads that this rank attends with."""
        count = self.config.heads // (self.groups.tp.size() * self.heads.head_groups)
        first = (self.groups.tp.rank() * self.heads.head_groups + self.heads.head_group) * count
        return slice(first, first + count)

    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        return self.output(self.mix(hidden_states, sequences, aux))

    def mix(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        """Returns the heads' outputs [S, B, N, D], at this context-parallel rank's positions."""
        if self.heads.lanes > 1:
            return self._attend_in_lanes(*self.project(hidden_states, sequences.batch), sequences, aux)
        q, k, v = self.attention_inputs(hidden_states, sequences.batch)
        if self._reports_logits(aux):
            aux.reports[self] = self.largest_logits(q, k, sequences.documents)
        mixed = self.attend(q, k, v, sequences.documents)
        return self.heads.split_sequence(mixed) if self.heads.ranks > 1 else mixed

    def attention_inputs(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values [S, B, N, D] of this rank's heads, over whole sequences."""
        q, k, v = self.project(hidden_states, sequences)
        if self.heads.ranks > 1:
            q, k, v = self.heads.join_sequence([q, *self._for_every_rank(k, v)])
        return *self.position(q, k), v

    def output(self, mixed: Tensor) -> Tensor:
        """[S, B, N, D] -> this rank's tokens."""
        return self.linear.scattered(mixed.flatten(2).flatten(0, 1), self.out, self.groups.tp)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, span: range | None = None) -> Tensor:
        """The keys and values cover whole sequences. So do the queries, unless they are those of `span`."""
        return self._attend(q, k, v, documents) if span is None else attend_span(q, k, v, span, documents)

    def largest_logits(self, q: Tensor, k: Tensor, documents: Documents | None, span: range | None = None) -> Tensor:
        """[N]: of those that `attend` would use."""
        if span is None:
            return self._largest_logits(q, k, documents)
        parts = causal_parts(q, k, k, span, documents)
        return torch.stack([self._largest_logits(part.q, part.k, None) for part in parts]).amax(0)

    def _attend_in_lanes(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        """Attends with more ranks than heads. A rank takes its heads' keys, and some of their queries."""
        positions = torch.arange(len(q), device=q.device) + self.groups.cp.rank() * len(q)
        q, k = self.position(q, k, positions.unsqueeze(1))
        k, v = self.heads.join_sequence(self._for_every_rank(k, v))
        spans = list(zip(self.heads.deal_queries(q), self.heads.query_spans(len(k)), strict=True))
        if self._reports_logits(aux):
            largest = [self.largest_logits(queries, k, sequences.documents, span) for queries, span in spans]
            aux.reports[self] = torch.stack(largest).amax(0)
        mixed = [self.attend(queries, k, v, sequences.documents, span) for queries, span in spans]
        return self.heads.return_outputs(torch.stack(mixed))

    def _reports_logits(self, aux: AuxOutputs) -> bool:
        return aux.wants_logits or (self.update_hook is not None and torch.is_grad_enabled())

    def _for_every_rank(self, k: Tensor, v: Tensor) -> list[Tensor]:
        heads = math.lcm(k.shape[2], self.heads.head_groups)  # every group needs a key head
        return [self.heads.for_every_lane(repeat_heads(tensor, heads)) for tensor in (k, v)]

    @abstractmethod
    def project(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [S, B, N, D]."""

    @abstractmethod
    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last changes to queries and keys. Without `positions` [S, B], they span whole sequences."""

    @abstractmethod
    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        """Returns the factors for the named matrices' rows that scale each head's logits [N]."""
