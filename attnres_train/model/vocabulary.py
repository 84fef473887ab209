"""The two ends of the model. Tensor parallelism splits both by vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnres_parallel.ops.cross_entropy import chunked_cross_entropy_sum, cross_entropy_sum
from attnres_parallel.runtime import mcore
from attnres_train.model.architecture import loss_chunk
from attnres_train.model.builder import Builder


class Embedding(nn.Module):
    """The vocabulary-parallel embedding, whose output is already split along the sequence."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        model = build.model
        with torch.device("meta"):
            self.lookup = mcore.VocabParallelEmbedding(
                model.vocab_size,
                model.hidden,
                init_method=None,
                reduce_scatter_embeddings=True,
                config=mcore.ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False),
                tp_group=build.groups.tp,
            )
        is_shared = model.tie_embeddings or model.mtp_layers > 0  # with the last stage
        self.lookup.weight = build.table("embedding", model.vocab_size, split_axis=0, tied=is_shared)

    def forward(self, tokens: Tensor) -> Tensor:
        """[sequences, positions] -> this rank's [tokens, hidden], position-major."""
        embedded: Tensor = self.lookup(tokens)
        return embedded.flatten(0, 1)


class Losses(NamedTuple):
    """What the head finds in one microbatch. All tensor-parallel ranks get the same."""

    objective: Tensor  # the weighted sum of all that follows
    sums: Tensor  # [2, depths, sequences], without gradient: the nats, and the terms of the z-loss


class Head(nn.Module):
    """The product that gives the logits, with the loss over them."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        tied = build.model.tie_embeddings
        self.group = build.groups.tp
        self.linear = build.backend.linear
        self.z_loss = build.model.z_loss
        self.weight = build.table("embedding" if tied else "head", build.model.vocab_size, split_axis=0, tied=tied)
        self.chunk = loss_chunk(build.model) if "chunked_loss" in build.fast_paths else None

    def forward(self, hidden_states: Tensor, labels: Tensor, loss_scales: Tensor | None) -> Losses:
        """Scores the next token, and any further depths, in one GEMM. `labels` are [sequences, depths, positions].

        `hidden_states` has the depths one after the other. The objective's gradient must be
        the first of `loss_scales`, which has one for each depth.
        """
        # In the order in which tensor parallelism joins the ranks' tokens: [ranks, depths, positions, sequences].
        ordered = labels.unflatten(2, (self.group.size(), -1)).permute(2, 1, 3, 0)
        labels = ordered.flatten()
        factors = None
        if loss_scales is not None and (self.z_loss or len(loss_scales) > 1):
            by_depth = torch.stack([loss_scales / loss_scales[0], torch.zeros_like(loss_scales)])
            by_depth[1, :1].fill_(self.z_loss)
            factors = by_depth[:, None, :, None, None].expand(2, *ordered.shape).flatten(1)
        if self.chunk is None or len(labels) <= self.chunk:
            scored = cross_entropy_sum(self.logits(hidden_states), labels, self.group, factors)
        else:
            scale = None if loss_scales is None else loss_scales[0]
            scored = chunked_cross_entropy_sum(
                hidden_states, self.weight, labels, scale, self.linear, self.group, self.chunk, factors
            )
        return Losses(scored.objective, scored.by_token.view(2, *ordered.shape).sum((1, 3)))

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Returns this rank's part of the logits."""
        return self.linear(hidden_states, self.weight, gather_over=self.group)
