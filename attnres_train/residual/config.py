"""The `residual` section of the configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from attnres_parallel.runtime.errors import require
from attnres_train.config.traits import Affects, History, MayChange
from attnres_train.config.typed import Count, FrozenDict, NonNegative, Positive


@dataclass(frozen=True)
class ResidualConfig:
    """One schema for all schemes, so that an experiment's block size survives `residual=prenorm`."""

    name: str = "block"
    """The [residual scheme](model.md#attention-residuals), which `residual=NAME` sets: a file in
    `residual/schemes/`."""
    block_size: Count = 4
    """The number of sublayers in a block of Block AttnRes. Aim at about 8 blocks."""
    kernels: Annotated[Literal["auto", "triton", "torch"], Affects.NOTHING, MayChange.ON_RESUME] = "auto"
    """Which [kernels](performance.md#the-depth-kernels) compute the attention over depth. `auto` is Triton's on a
    GPU."""
    weighting: Literal["softmax", "sigmoid"] = "softmax"
    """How the logits over depth become weights. It is one of [AttnRes's options](model.md#options-of-attnres)."""
    query: Literal["learned", "input", "none"] = "learned"
    """Where a read's query comes from: a learned vector, a projection of its input, or none (static weights)."""
    key_norm: bool = True
    """Apply RMSNorm to each source before it meets the query."""
    heads: Count = 1
    """The number of groups of channels that have depth weights of their own."""
    window: Count | None = None
    """Read only the embedding and this many newest blocks."""
    logit_scale: Positive = 1.0
    """A factor on the logits over depth."""
    like_sum: Annotated[bool | None, History.TIMELESS] = None
    """Divide each pre-norm's epsilon by the square of its number of sources, so that AttnRes starts as exactly
    PreNorm's function. By default it is on in a run that [starts from a PreNorm
    model](open-models.md#from-prenorm-to-attnres)."""
    query_lr_multiplier: Annotated[NonNegative | None, Affects.TRAINING, MayChange.ON_RESUME] = None
    """A factor on the [learning rate of the depth queries](model.md#the-queries-learning-rate). By default it holds
    their peak rate at 0.002 or below, and a run that goes on from a checkpoint keeps that one's."""
    _target_: str | None = None
    """[Your own scheme](api.md#a-residual-scheme), as `my_module.MyClass`."""
    arguments: dict[str, Any] = FrozenDict()  # noqa: RUF009
    """What that class is built with. Keys that stand beside `_target_` are moved here."""

    def __post_init__(self) -> None:
        names = sorted(path.stem for path in Path(__file__).with_name("schemes").glob("[!_]*.py"))
        require(self.name in names or self._target_, f"residual.name={self.name} must be one of: {', '.join(names)}.")
