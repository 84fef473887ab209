"""What every sublayer's module offers, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from attnres_train.kernels.documents import Documents
from attnres_train.model.builder import Builder
from attnres_train.model.decoding import Decoding
from attnres_train.model.shapes import ParameterSpec
from attnres_train.model.spec import SublayerSpec

if TYPE_CHECKING:
    from attnres_train.model.attention.softmax import SoftmaxAttention
    from attnres_train.model.moe.router import Router, Routing


class Sequences(NamedTuple):
    """How the tokens, which are position-major, make up sequences."""

    batch: int
    documents: Documents | None = None  # if attention must stay within each


@dataclass
class AuxOutputs:
    """What sublayers report beside their output. A recomputed pass writes to a copy of its own, which is dropped."""

    wants_logits: bool = False
    routings: dict[Router, Routing] = field(default_factory=dict)
    largest_logits: dict[SoftmaxAttention, Tensor] = field(default_factory=dict)  # for each of this rank's heads

    def update(self, other: AuxOutputs) -> None:
        self.routings |= other.routings
        self.largest_logits |= other.largest_logits


class Sublayer(nn.Module, ABC):
    """One attention, MLP or MoE. It is built as `cls(name, spec, build)`, and `name` prefixes its tensors' names."""

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__()
        self.name = name
        self.spec = spec
        self.config = build.model
        self.groups = build.groups
        self.linear = build.backend.linear
        self.declare(spec.parameters(), build)

    def declare(self, parameters: dict[str, ParameterSpec], build: Builder) -> None:
        """Makes each an attribute."""
        for attribute, parameter in parameters.items():
            self.register_parameter(attribute, build.parameter([self.name], parameter))

    @abstractmethod
    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        """This rank's normalised input [tokens, hidden], position-major -> its output."""

    @abstractmethod
    def start_decoding(self, sequences: int) -> Decoding:
        """The same function for generation, with an empty KV cache if it needs one."""
