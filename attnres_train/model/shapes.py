"""The plain values in which a kind of sublayer describes itself. Nothing here imports torch."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from attnres_parallel.roles import Role
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.architecture import Recompute
from attnres_train.model.draws import Initializer, constant

Shape = tuple[int, ...]
Sharding = Literal["replicated", "split", "routed", "tables", "small"]  # the fields of `Cost`
COLUMN, ROW = 0, 1  # the axis that a column-parallel and a row-parallel linear layer split


@dataclass(frozen=True)
class ParameterSpec:
    """One parameter of a module. It fuses the named tensors, of which matrices are [outputs, inputs]."""

    shapes: dict[str, Shape]
    split_axis: int | None = None  # by tensor parallelism
    role: Role = Role.MATRIX
    initializer: Initializer | None = None  # by default normal, with `model.init_std`
    experts: int = 0  # each routed expert has these tensors
    top_k: int = 1  # and a token takes this many experts
    allows_fp8: bool = True  # if it is a matrix
    feeds: Literal["residual", "head"] | None = None  # for muP: if it makes a sublayer's output, or the head's input
    heads: dict[str, int] = field(default_factory=dict)  # of the matrices that per-head Muon divides by rows

    @property
    def size(self) -> int:
        """The number of its elements, or of one expert's."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def flops(self) -> int:
        """The FLOPs of one token in each of its three GEMMs: the output's, and the input's and its own gradient's."""
        return 2 * self.size * self.top_k if self.role in (Role.MATRIX, Role.TABLE) else 0

    @property
    def sharding(self) -> Sharding:
        if self.role is not Role.MATRIX:
            return "small"
        return "routed" if self.experts else "replicated" if self.split_axis is None else "split"


def gain(name: str, width: int) -> ParameterSpec:
    """Describes the gain of an RMSNorm."""
    return ParameterSpec({name: (width,)}, role=Role.SMALL, initializer=constant(1.0))


class Workload(NamedTuple):
    """How one rank runs one microbatch: all that a sublayer's costs depend on, apart from the model."""

    tokens: int  # on this rank
    positions: int  # of a whole sequence
    micro_batch: int
    tp: int
    cp: int
    ep: int
    node_ranks: int  # 0 if one node holds the job
    recompute: Recompute
    fast_paths: FastPaths
    element_bytes: int
    is_compiled: bool


class Footprint(NamedTuple):
    """The activation memory of one token."""

    saved: float = 0  # from the forward pass to the backward pass
    deferred: float = 0  # from a split backward pass to the weight pass
    scratch: float = 0  # at the worst moment of the backward pass


class Exported(NamedTuple):
    """A tensor of a Hugging Face folder that is more than one of ours under another name."""

    parts: tuple[str, ...]  # joined along the first axis
    groups: int = 1  # each part is cut into this many, and the pieces take turns
    view: Shape | None = None
    needs_float32: bool = False
