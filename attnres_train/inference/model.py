"""The training modules as one stage, with memory for their weights and nothing else. Shapes: T tokens, H hidden."""

import torch
from torch import Tensor

from attnres_parallel.collectives import gather_rows
from attnres_parallel.groups import Groups
from attnres_parallel.sharding import ParameterStore, Shard
from attnres_train.backend.plain import Backend
from attnres_train.checkpoint.trained import Trained, load_weights
from attnres_train.config.schema import Config
from attnres_train.model.builder import Builder
from attnres_train.model.router import Router
from attnres_train.model.stage import DecoderStage

NOT_FINITE = "The model's logits are not finite: its training has diverged. Name an earlier checkpoint."


class Model:
    """Its weights are undefined until something fills its `shards`."""

    def __init__(self, config: Config, groups: Groups) -> None:
        self.config, self.groups = config, groups
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.store = ParameterStore(groups, self.dtype)
        build = Builder(config.model, "none", self.store, Backend(), stage=0)
        self.stage = DecoderStage(config.residual, range(config.model.sublayers), True, build)
        self.store.check_complete(self.stage)
        for parameter in self.stage.requires_grad_(False).parameters():
            parameter.data = parameter.new_empty(parameter.shape)

    @classmethod
    def load(cls, origin: str, config: Config, groups: Groups) -> tuple["Model", Trained]:
        """All ranks call this together. It also gives the checkpoint, which may be newer than `config`'s."""
        model = cls(config, groups)
        return model, load_weights(origin, model.shards(), groups.control)

    def shards(self) -> list[Shard]:
        """Views of all that this rank computes with, under a checkpoint's names."""
        store = self.store
        shards = [shard for each in store.declared for shard in store.shards(each, each.parameter, "weight/")]
        routers = [module for module in self.stage.modules() if isinstance(module, Router)]
        return shards + [Shard(f"buffer/{each.name}_bias", tuple(each.bias.shape), (0,), each.bias) for each in routers]

    def logits(self, hidden: Tensor) -> Tensor:
        """[T, H], the same on all tensor-parallel ranks -> [T, the padded vocabulary] in float32."""
        assert self.stage.head
        own, group = hidden @ self.stage.head.weight.T, self.groups.tensor
        return gather_rows(own, group).view(group.size(), *own.shape).transpose(0, 1).flatten(1).float()
