"""The keys of the mixture of experts."""

from dataclasses import dataclass
from typing import Annotated, Literal

from attnres_train.config.traits import Affects, MayChange
from attnres_train.config.typed import Count, Natural, NonNegative, Positive, Range, Width

IDLE_LOAD = 0.1  # of an even share. An expert that gets less counts as idle
QUANTILE_BINS = 1024  # of each expert's histogram


@dataclass(frozen=True)
class MoEConfig:
    """The section `model.moe`."""

    experts: Annotated[int, Range(0, 2**15)] = 0  # tokens are sorted by 16-bit keys
    """The number of routed experts in a layer; 0 makes every layer dense."""
    top_k: Count = 2
    """The number of routed experts that each token takes."""
    expert_hidden: Width = 64
    """The inner width of one expert, a multiple of 8."""
    shared_experts: Annotated[int, Range(0, 1024)] = 1
    """The number of experts that every token takes."""
    latent_dim: Width | None = None
    """Turns on [LatentMoE](model.md#the-mixture-of-experts): routed experts work at this width, a multiple of 8."""
    latent_norm: bool = True
    """Apply RMSNorm to the routed experts' sum, before it is projected back from that width."""
    dense_layers: Natural = 1
    """The number of leading layers that have a dense MLP in place of experts."""
    route_scale: Positive = 1.0
    """A factor on the weights of a token's routed experts."""
    score: Literal["sigmoid", "softmax"] = "sigmoid"
    """How the router's logits become scores."""
    renormalise: bool = True
    """Divide the scores of a token's experts by their sum."""
    groups: Count = 1
    """For group-limited routing, the number of equal groups of consecutive experts."""
    top_groups: Count = 1
    """How many groups a token may take experts from: those whose best two scores have the largest sum."""
    balancing: Annotated[Literal["sign", "quantile"], Affects.TRAINING, MayChange.ANY_TIME] = "sign"
    """How [the experts' biases](model.md#load-balancing) even the load: by a fixed step, or by Quantile Balancing."""
    bias_rate: Annotated[NonNegative, Affects.TRAINING, MayChange.ANY_TIME] = 1e-3
    """How far `balancing=sign` moves an expert's bias in a step; 0 is off."""
    balance_weight: Annotated[NonNegative, Affects.TRAINING, MayChange.ANY_TIME] = 1e-4
    """The coefficient of the sequence-wise load-balancing aux loss; 0 is off."""
    z_loss: Annotated[NonNegative, Affects.TRAINING, MayChange.ANY_TIME] = 0.0
    """The weight of each router's [z-loss](recipes.md#z-loss); 0 is off, and 1e-3 is usual."""
