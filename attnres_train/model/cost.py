"""Parameters and arithmetic of each part of the model, counted from its configuration alone."""

import math
from dataclasses import dataclass

from attnres_parallel.roles import Role
from attnres_train.config.schema import Config
from attnres_train.model.config import ModelConfig
from attnres_train.residual.scheme import Scheme, scheme_for

FEWEST_CHUNK_LOGITS = 2**22  # smaller chunks would save no memory worth their launches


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
    """The embedding, each sublayer with its read, and the head with its read."""
    model, scheme = config.model, scheme_for(config.residual, config.model)
    table = model.vocab_size * model.hidden
    parts = [_sublayer(model, sublayer, config.train.seq_len) for sublayer in range(model.sublayers)]
    parts.append(Cost(tables=0 if model.tie_embeddings else table, flops=2 * table))
    return [Cost(tables=table), *(part + _read(scheme, read) for read, part in enumerate(parts))]


def training_flops_per_token(config: Config) -> int:
    """Forward and backward. Recomputation does not count, as MFU's definition asks."""
    return 3 * sum(cost.flops for cost in part_costs(config))


def loss_chunk(model: ModelConfig) -> int:
    """The tokens whose logits the chunked loss holds at once.

    Each chunk reads and writes the head's whole float32 gradient. With as many tokens as the model is wide, its
    logits take about as much memory as that gradient, and its arithmetic hides the traffic.
    """
    tokens = max(model.hidden, FEWEST_CHUNK_LOGITS // model.vocab_size)
    return 1 << (tokens - 1).bit_length()


def _read(scheme: Scheme, read: int) -> Cost:
    total = Cost()
    for shape, role, _ in scheme.weights(read).values():
        size = math.prod(shape)
        total += _used(replicated=size) if role is Role.MATRIX else _used(small=size, products=size * (len(shape) > 1))
    return total


def _sublayer(model: ModelConfig, sublayer: int, seq_len: int) -> Cost:
    hidden, width, heads, channels = model.hidden, model.head_dim, model.heads, model.heads * model.head_dim
    match model.kind(sublayer):
        case "gqa":
            split = 2 * (heads + model.key_heads) * width * hidden
            return _used(split=split, small=2 * width * model.qk_norm, products=channels * seq_len)
        case "mla":
            rank, shared = model.mla.kv_rank, model.mla.shared_key_dim
            split = (2 * channels + heads * shared) * hidden + 2 * channels * rank
            scores = (2 * channels + heads * shared) * seq_len // 2
            return _used(split=split, replicated=(rank + shared) * hidden, small=rank, products=scores)
        case "kda":
            # The scan's products with chunks of 64, from Kimi Linear's report: 6 D^2 + 3 C D + C^2 operations a head.
            scan = heads * (6 * width**2 + 3 * 64 * width + 64**2) // 2
            small = channels * (3 * model.kda.conv_size + 1) + heads + width
            split, replicated = channels * (4 * hidden + 2 * width), (2 * width + heads) * hidden
            return _used(split=split, replicated=replicated, small=small, products=scan)
        case "dense":
            return _used(split=3 * model.mlp_hidden * hidden)
        case "moe":
            moe = model.moe
            expert, router = 3 * moe.expert_hidden * hidden, moe.experts * hidden
            routed = Cost(routed=moe.experts * expert, active=moe.top_k * expert, flops=2 * moe.top_k * expert)
            return routed + _used(replicated=moe.shared_experts * expert, small=router, products=router)


def _used(split: int = 0, replicated: int = 0, small: int = 0, products: int = 0) -> Cost:
    """Weights that every token uses. `products` are the multiplications beyond those by the matrices."""
    matrices = split + replicated
    return Cost(replicated, split, small=small, active=matrices + small, flops=2 * (matrices + products))
