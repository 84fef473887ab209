"""The SwiGLU feed-forward network."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import silu

from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.decoding import Decoding, Stateless
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.sublayer import Sequences, Sublayer


class MLP(Sublayer):
    """The dense sublayer, whose width tensor parallelism splits."""

    gate_up: Tensor
    down: Tensor

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__(name, spec, build)
        self.group: ProcessGroup | None = build.groups.tp
        self.recompute = build.recompute == "selective"

    def start_decoding(self, sequences: int) -> Decoding:
        return Stateless(lambda hidden_states, _: self._output(hidden_states))

    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        return recomputed(self._output, self.recompute)(hidden_states)

    def _output(self, hidden_states: Tensor) -> Tensor:
        return self.linear.scattered(
            swiglu(self.linear(hidden_states, self.gate_up, self.group)), self.down, self.group
        )


@fusable()
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate) * up
