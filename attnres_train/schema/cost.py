"""The parameters and FLOPs of a configuration. Unlike the rest of this package, it imports torch."""

from attnres_train.model.cost import Cost, model_costs
from attnres_train.residual.scheme import scheme_for
from attnres_train.schema.config import Config


def part_costs(config: Config) -> list[Cost]:
    """The embedding, each sublayer with its read, and the head with its read."""
    return model_costs(config.model, scheme_for(config.residual, config.model), config.train.seq_len)


def training_flops_per_token(config: Config) -> int:
    """Forward and backward. Recomputation does not count, as MFU's definition asks."""
    return 3 * sum(cost.flops for cost in part_costs(config))
