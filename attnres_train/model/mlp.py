"""The SwiGLU feed-forward network."""

from torch import Tensor, nn
from torch.nn.functional import silu

from attnres_parallel.fusion import fusable
from attnres_train.model.builder import Builder
from attnres_train.model.recompute import recomputed
from attnres_train.model.sublayer import Notes, Sequences


class MLP(nn.Module):
    """With `split`, tensor parallelism divides its width. Without, each rank runs all of it on its own tokens."""

    def __init__(self, name: str, width: int, build: Builder, split: bool) -> None:
        super().__init__()
        self.group, self.linear = build.groups.tensor if split else None, build.backend.linear
        self.recompute = build.recompute == "selective"
        hidden = build.model.hidden
        self.gate_up = build.matrices(
            {f"{name}.gate": (width, hidden), f"{name}.up": (width, hidden)}, split_axis=0 if split else None
        )
        self.down = build.matrices({f"{name}.down": (hidden, width)}, split_axis=1 if split else None)

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        return recomputed(self._output, self.recompute)(rows)

    def _output(self, rows: Tensor) -> Tensor:
        return self.linear.scattered(swiglu(self.linear(rows, self.gate_up, self.group)), self.down, self.group)


@fusable()
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate) * up
