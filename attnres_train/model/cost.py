"""Parameters and arithmetic of each part of the model, counted from its configuration alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from attnres_train.model.config import ModelConfig
from attnres_train.model.mtp.spec import predictor_parameters
from attnres_train.model.shapes import ParameterSpec
from attnres_train.residual.scheme import Scheme


@dataclass(frozen=True)
class Cost:
    """One part of the model. Its parameters are counted by how they are sharded."""

    replicated: int = 0  # matrices that every rank of a stage holds
    split: int = 0  # matrices that tensor parallelism splits
    routed: int = 0  # the experts' matrices
    tables: int = 0  # embedding or head: split too, but not for Muon
    small: int = 0  # routers, gains and queries
    active: int = 0  # what one token uses, without embedding, head and multi-token prediction
    flops: int = 0  # of one token's forward pass, in GEMMs; causal attention counts half its scores

    def __add__(self, other: "Cost") -> "Cost":
        return Cost.total((self, other))

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls(*map(sum, zip(*(vars(cost).values() for cost in costs), strict=True)))

    @property
    def parameters(self) -> int:
        return self.replicated + self.split + self.routed + self.tables + self.small


def model_costs(model: ModelConfig, scheme: Scheme, positions: int) -> list[Cost]:
    """The embedding, each sublayer with its read, and the head with its read and any multi-token prediction."""
    table = model.vocab_size * model.hidden
    by_kind = {
        spec.name: _cost(spec.parameters().values()) + Cost(flops=round(spec.mixing_flops(positions)))
        for spec in model.specs
    }
    parts = [by_kind[model.kind(sublayer)] for sublayer in range(model.sublayers)]
    parts.append(Cost(tables=0 if model.tie_embeddings else table, flops=2 * table))
    predictor = _cost(predictor_parameters(model).values()) + parts[-3] + parts[-2] + Cost(flops=2 * table)
    parts[-1] = sum([replace(predictor, active=0)] * model.mtp_layers, parts[-1])
    reads = [
        _cost(ParameterSpec({name: shape}, role=role) for name, (shape, role, _) in scheme.weights(read).items())
        for read in range(len(parts))
    ]
    return [Cost(tables=table), *(part + read for part, read in zip(parts, reads, strict=True))]


def _cost(parameters: Iterable[ParameterSpec]) -> Cost:
    total = Cost()
    for parameter in parameters:
        elements = {parameter.sharding: parameter.size * (parameter.experts or 1)}
        total += Cost(**elements, active=parameter.size * parameter.top_k, flops=parameter.flops)
    return total
