"""What every sublayer's module offers, and what it is given."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from attnres_parallel.params.sharding import Shard
from attnres_train.kernels.documents import Documents
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.decoding import Decoding
from attnres_train.model.shapes import ParameterSpec
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.update_hook import UpdateHook


class Sequences(NamedTuple):
    """How the tokens, which are position-major, make up sequences."""

    batch: int
    documents: Documents | None = None  # if attention must stay within each


class Sublayer(nn.Module, ABC):
    """One attention, MLP or MoE. It is built as `cls(name, spec, build)`, and `name` prefixes its tensors' names."""

    update_hook: type[UpdateHook] | None = None  # which gets what it puts into `aux.reports`

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__()
        self.name = name
        self.spec = spec
        self.config = build.model
        self.options = spec.options
        self.groups = build.groups
        self.linear = build.backend.linear
        self.declare(spec.parameters(), build)

    def declare(self, parameters: dict[str, ParameterSpec], build: Builder) -> None:
        """Makes each parameter an attribute."""
        for attribute, parameter in parameters.items():
            self.register_parameter(attribute, build.parameter([self.name], parameter))

    def buffer_shards(self) -> list[Shard]:
        """Returns views of its tensors that no gradient trains, which all ranks of a stage hold alike."""
        return []

    @abstractmethod
    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        """Maps this rank's normalised input [tokens, hidden], which is position-major, to its output."""

    @abstractmethod
    def start_decoding(self, sequences: int) -> Decoding:
        """Returns the same function for generation, with an empty KV cache if it needs one."""
