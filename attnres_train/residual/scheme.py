"""What a residual scheme owes the model and the pipeline. Shapes: T tokens, H hidden; all state is [T, H].

To add one, put a file with one subclass into schemes/, and a YAML that names the file into configs/residual/.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_parallel.runtime.fusion import fusable
from attnres_train.config.secrets import revealed
from attnres_train.config.targets import target_class
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.draws import Initializer, constant
from attnres_train.residual.config import ResidualConfig

# (a sublayer's number, its normalised input) -> its output
RunSublayer = Callable[[int, Tensor], Tensor]


class ModelShape(Protocol):
    """All that a scheme knows of the model."""

    @property
    def sublayers(self) -> int: ...
    @property
    def hidden(self) -> int: ...
    @property
    def norm_eps(self) -> float: ...


class Weight(NamedTuple):
    """A parameter that a scheme learns at one read."""

    shape: tuple[int, ...]
    role: Role
    initializer: Initializer


class Connection(NamedTuple):
    """How one sublayer is wired into the state."""

    read: Tensor  # its input, before the pre-norm
    write: Callable[[Tensor], DepthState]  # the state after its output
    coefficients: Tensor | None = None  # [any, k]; the mean over the first axis goes to `mixing`


class Scheme(nn.Module, ABC):
    """Owns the state that flows through depth, and the pre-norms. Until `build` it holds no parameters.

    *Reads* are numbered like the sublayers that they feed. The one after the last sublayer feeds the head.
    """

    attends = False  # whether the coefficients are a weight for each source

    def __init__(self, config: ResidualConfig, model: ModelShape) -> None:
        super().__init__()
        self.config = config
        self.sublayers = model.sublayers
        self.hidden = model.hidden
        self.eps = model.norm_eps
        self.built = nn.ParameterDict()

    @property
    def is_two_phase(self) -> bool:
        """Whether `advance` runs on the depth kernels."""
        return False

    def weights(self, read: int) -> dict[str, Weight]:
        """What the scheme learns at one read. Extend it."""
        return {"norm": Weight((self.hidden,), Role.SMALL, constant(1.0))}

    def carried(self, depth: int) -> Carried:
        """Describes the state after `depth` sublayers, for the pipeline's plan."""
        return Carried(live=1)

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(live=(embedding,))

    @abstractmethod
    def connect(self, state: DepthState, read: int) -> Connection: ...

    @abstractmethod
    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        """Returns each read's weights on the embedding and each earlier output, given its mean coefficients."""

    def kernels_on(self, device: torch.device, dtype: torch.dtype) -> str:
        """Names its kernels, for the log. Raises InputError if the configuration asks for what cannot run."""
        return "torch"

    def build(self, reads: Sequence[int], declare: Callable[[int, str, Weight], nn.Parameter]) -> None:
        """Makes the parameters of one stage's reads."""
        for read in reads:
            for name, weight in self.weights(read).items():
                self.built[f"{read}/{name}"] = declare(read, name, weight)

    def choose_kernels(self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths) -> None:
        """Call it once, after `build`."""

    def weight(self, read: int, name: str) -> Tensor:
        return self.built[f"{read}/{name}"]

    def normalise(self, hidden_states: Tensor, gain: Tensor | None = None) -> Tensor:
        return normalise(hidden_states, gain, self.eps)

    def norm_eps(self, read: int) -> float:
        """The epsilon of a read's pre-norm."""
        return self.eps

    def pre_norm(self, hidden_states: Tensor, read: int) -> Tensor:
        return normalise(hidden_states, self.weight(read, "norm"), self.norm_eps(read))

    def starts_segment(self, sublayer: int) -> bool:
        """Whether `advance` must begin anew here. Stages and recomputation may make it do so anywhere."""
        return False

    def segments(self, sublayers: range, by_layer: bool = False) -> list[range]:
        """A stage's sublayers, as `advance` takes them. Full recomputation works `by_layer`."""
        starts = [i for i in sublayers if i == sublayers.start or self.starts_segment(i) or (by_layer and i % 2 == 0)]
        return [range(*ends) for ends in pairwise([*starts, sublayers.stop])]

    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState:
        """Runs these sublayers. A scheme may do it in a faster form."""
        return self.advance_by(self.connect, state, segment, run)

    def advance_by(
        self, connect: Callable[[DepthState, int], Connection], state: DepthState, segment: range, run: RunSublayer
    ) -> DepthState:
        """Read by read, as `connect` defines it."""
        for sublayer in segment:
            read, write, _ = connect(state, sublayer)
            state = write(run(sublayer, self.pre_norm(read, sublayer)))
        return state

    def finish(self, state: DepthState) -> Tensor:
        """The head's normalised input."""
        return self.pre_norm(self.connect(state, self.sublayers).read, self.sublayers)


@fusable()
def normalise(hidden_states: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return rms_norm(hidden_states, hidden_states.shape[-1:], gain, eps)


def scheme_for(config: ResidualConfig, model: ModelShape) -> Scheme:
    if config._target_:
        scheme_class = target_class("residual", config._target_, Scheme, config.arguments, given=2)
        return scheme_class(config, model, **revealed(config.arguments))
    module = import_module(f"attnres_train.residual.schemes.{config.name}")
    (scheme,) = (
        member
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Scheme) and member.__module__ == module.__name__
    )
    return scheme(config, model)
