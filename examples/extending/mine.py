"""One of each thing that a user can add to the trainer. mine.yaml names them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnres_train import Callback
from attnres_train.extend import (
    COLUMN,
    ROW,
    Carried,
    Connection,
    DepthState,
    Owned,
    ParameterSpec,
    Role,
    Scheme,
    Stateless,
    Sublayer,
    SublayerSpec,
    UpdateRule,
    Weight,
    constant,
)


class Shortcut(Scheme):
    """PreNorm, except that each read also adds a learned multiple of the embedding."""

    def __init__(self, config: Any, model: Any, first_scale: float) -> None:
        super().__init__(config, model)
        self.first_scale = first_scale

    def weights(self, read: int) -> dict[str, Weight]:
        return super().weights(read) | {"shortcut": Weight((1,), Role.SMALL, constant(self.first_scale))}

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(blocks={0: embedding}, live=(embedding,))

    def carried(self, depth: int) -> Carried:
        return Carried(blocks=(0,), live=1)

    def connect(self, state: DepthState, read: int) -> Connection:
        (stream,) = state.live
        scale = self.weight(read, "shortcut")
        return Connection(
            read=stream + scale * state.blocks[0],
            write=lambda output: DepthState(state.blocks, live=(stream + output,)),
            coefficients=scale.view(1, 1),
        )

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        return [[1 + scale] + [1.0] * read for read, (scale,) in enumerate(coefficients)]


class SquaredReLU(SublayerSpec):
    """An MLP with two matrices, whose width tensor parallelism splits."""

    def __init__(self, model: Any, expansion: int) -> None:
        super().__init__(model)
        self.width = expansion * model.hidden

    def parameters(self) -> dict[str, ParameterSpec]:
        return {
            "up": ParameterSpec({"up": (self.width, self.model.hidden)}, COLUMN),
            "down": ParameterSpec({"down": (self.model.hidden, self.width)}, ROW),
        }

    def module_class(self) -> type[Sublayer]:
        return SquaredReLUModule


class SquaredReLUModule(Sublayer):
    def forward(self, hidden_states: Tensor, *_: Any) -> Tensor:
        inner = self.linear(hidden_states, self.up, gather_over=self.groups.tp)
        return self.linear.scattered(inner.relu().square(), self.down, self.groups.tp)

    def start_decoding(self, sequences: int) -> Stateless:
        return Stateless(self.forward)


class Momentum(UpdateRule):
    """SGD with momentum. Each matrix's step is scaled to a fixed size, which takes the whole matrix."""

    state_names = ("momentum",)

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def update(self, owned: Owned, lr: Tensor, step: Tensor) -> None:
        direction = owned.state["momentum"].mul_(self.beta).add_(owned.gradients)
        if owned.role is Role.MATRIX:
            direction = owned.map_matrices(lambda m: m / (m.norm(dim=(1, 2), keepdim=True) + 1e-12), direction)
        owned.weights.mul_(1 - lr * owned.weight_decay).sub_(lr * direction)


class Patience(Callback):
    """Stops the run when the validation loss has not improved for some validations."""

    def __init__(self, validations: int) -> None:
        self.validations = validations
        self.losses: list[float] = []

    def after_step(self, trainer: Any) -> None:
        if "val_loss" in trainer.metrics:
            self.losses.append(trainer.metrics["val_loss"])
            trainer.log({"best_val_loss": min(self.losses)})
            if min(self.losses) not in self.losses[-self.validations :]:
                trainer.stop("the validation loss has stopped falling")

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]
