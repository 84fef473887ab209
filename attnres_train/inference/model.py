"""The training modules as one stage, with memory for their weights and nothing else. Shapes: T tokens, H hidden."""

import torch
from torch import Tensor

from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.runtime.collectives import all_gather_sequence
from attnres_parallel.runtime.errors import RunError
from attnres_parallel.runtime.groups import Groups
from attnres_train.checkpoint.trained import Trained
from attnres_train.model.backend.plain import Backend
from attnres_train.model.builder import Builder
from attnres_train.model.transformer import Transformer
from attnres_train.schema.config import Config


class DivergedError(RunError):
    """The ranks of a tensor-parallel group raise this together, since they have the same logits."""

    def __str__(self) -> str:
        return "The model's logits are not finite: its training has diverged. Name an earlier checkpoint."


class Model:
    """A model for `eval` and `generate`. Its weights are undefined until something fills its `shards`."""

    def __init__(self, config: Config, groups: Groups) -> None:
        self.config = config
        self.groups = groups
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.store = ParameterStore(groups, self.dtype)
        build = Builder(config.model, "none", self.store, Backend(), stage=0)
        self._transformer = Transformer(config.model, config.residual, {0: range(config.model.sublayers)}, 0, build)
        self.stage = self._transformer.stage(0)
        for parameter in self.stage.requires_grad_(False).parameters():
            parameter.data = parameter.new_empty(parameter.shape)

    @classmethod
    def load(cls, trained: Trained, config: Config, groups: Groups) -> tuple["Model", Trained]:
        """All ranks call this together. It also gives the checkpoint, which may be newer than `config`'s."""
        model = cls(config, groups)
        return model, trained.load(model.shards(), groups.control)

    def shards(self) -> list[Shard]:
        """Views of all that this rank computes with, under a checkpoint's names."""
        store = self.store
        shards = [
            shard for declared in store.declared for shard in store.shards(declared, declared.parameter, "weight/")
        ]
        return shards + self._transformer.buffer_shards()

    def logits(self, hidden: Tensor) -> Tensor:
        """[T, H], the same on all tensor-parallel ranks -> [T, the padded vocabulary] in float32."""
        assert self.stage.head
        local_logits = hidden @ self.stage.head.weight.T
        group = self.groups.tp
        return (
            all_gather_sequence(local_logits, group)
            .view(group.size(), *local_logits.shape)
            .transpose(0, 1)
            .flatten(1)
            .float()
        )
