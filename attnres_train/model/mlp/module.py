"""The gated feed-forward network, with SwiGLU or SiTU-GLU."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import silu

from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.architecture import SiTU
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
        gate_up = self.linear(hidden_states, self.gate_up, self.group)
        return self.linear.scattered(glu(gate_up, self.config.situ), self.down, self.group)


@fusable()
def glu(gate_up: Tensor, situ: SiTU | None) -> Tensor:
    """SwiGLU, or SiTU-GLU, which is the same near zero and bounded far from it."""
    gate, up = gate_up.chunk(2, dim=-1)
    if situ is None:
        return silu(gate) * up
    if situ.linear_beta is not None:
        up = _soft_cap(up, situ.linear_beta)
    return _soft_cap(gate, situ.beta) * gate.sigmoid() * up


def _soft_cap(values: Tensor, bound: float) -> Tensor:
    return bound * (values / bound).tanh()
