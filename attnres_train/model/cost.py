"""Parameters and arithmetic of each part of the model, counted from its configuration alone."""

from dataclasses import dataclass

from attnres_train.config.schema import Config
from attnres_train.model.config import ModelConfig
from attnres_train.residual.schemes import SCHEMES


@dataclass(frozen=True)
class Cost:
    """One part of the model. Its parameters are counted by how they are sharded."""

    replicated: int = 0  # matrices that every rank of a stage holds
    split: int = 0  # matrices that tensor parallelism splits
    routed: int = 0  # the experts' matrices
    tables: int = 0  # embedding or head: split too, but not for Muon
    small: int = 0  # routers, gains and queries
    active: int = 0  # what one token uses, without embedding and head
    flops: int = 0  # of one token's forward pass, in matrix products; causal attention counts half its scores

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def parameters(self) -> int:
        return self.replicated + self.split + self.routed + self.tables + self.small


def part_costs(config: Config) -> list[Cost]:
    """The embedding, each sublayer, and the head."""
    model = config.model
    table, read = (
        model.vocab_size * model.hidden,
        SCHEMES[config.residual.name].vectors_per_read * model.hidden,
    )
    sublayers = [_sublayer(model, i, read, config.train.seq_len) for i in range(model.sublayers)]
    head = Cost(tables=0 if model.tie_embeddings else table, small=read, active=read, flops=2 * table)
    return [Cost(tables=table), *sublayers, head]


def training_flops_per_token(config: Config) -> int:
    """Forward and backward. Recomputation does not count, as MFU's definition asks."""
    return 3 * sum(cost.flops for cost in part_costs(config))


def _sublayer(model: ModelConfig, sublayer: int, read: int, seq_len: int) -> Cost:
    hidden, moe = model.hidden, model.moe
    match model.kind(sublayer):
        case "attention":
            weights = 2 * (model.heads + model.kv_heads) * model.head_dim * hidden
            small = read + 2 * model.head_dim * model.qk_norm
            scores = 2 * model.heads * model.head_dim * seq_len
            return Cost(split=weights, small=small, active=weights + small, flops=2 * weights + scores)
        case "dense":
            weights = 3 * model.mlp_hidden * hidden
            return Cost(split=weights, small=read, active=weights + read, flops=2 * weights)
        case "moe":
            expert, router = 3 * moe.expert_hidden * hidden, moe.experts * hidden
            used = (moe.top_k + moe.shared_experts) * expert + router
            return Cost(
                replicated=moe.shared_experts * expert,
                routed=moe.experts * expert,
                small=read + router,
                active=used + read,
                flops=2 * used,
            )
