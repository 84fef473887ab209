"""The two ends of the model. Tensor parallelism splits both by vocabulary."""

import torch
from torch import Tensor, nn

from attnres_parallel.ops.cross_entropy import chunked_cross_entropy_sum, cross_entropy_sum
from attnres_parallel.runtime import mcore
from attnres_train.model.builder import Builder
from attnres_train.model.cost import loss_chunk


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
        self.lookup.weight = build.table("embedding", model.vocab_size, split_axis=0, tied=model.tie_embeddings)

    def forward(self, tokens: Tensor) -> Tensor:
        """[sequences, positions] -> this rank's [tokens, hidden], position-major."""
        embedded: Tensor = self.lookup(tokens)
        return embedded.flatten(0, 1)


class Head(nn.Module):
    """The product that gives the logits, with the loss over them."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        tied = build.model.tie_embeddings
        self.group = build.groups.tp
        self.linear = build.backend.linear
        self.weight = build.table("embedding" if tied else "head", build.model.vocab_size, split_axis=0, tied=tied)
        self.chunk = loss_chunk(build.model) if "chunked_loss" in build.fast_paths else None

    def forward(self, hidden_states: Tensor, labels: Tensor, loss_scale: Tensor | None) -> Tensor:
        """The sum in nats over the scored tokens. All tensor-parallel ranks get the same sum."""
        labels = labels.T.flatten()
        if self.chunk is None or len(labels) <= self.chunk:
            return cross_entropy_sum(self.logits(hidden_states), labels, self.group)
        return chunked_cross_entropy_sum(
            hidden_states, self.weight, labels, loss_scale, self.linear, self.group, self.chunk
        )

    def logits(self, hidden_states: Tensor) -> Tensor:
        """This rank's part of them."""
        return self.linear(hidden_states, self.weight, gather_over=self.group)
