"""The `data` section of the configuration."""

from dataclasses import dataclass
from itertools import pairwise

from attnres_parallel.runtime.errors import require
from attnres_train.config.typed import BelowOne, Count, NonNegative


@dataclass(frozen=True)
class Phase:
    """A mixture of the sources, from a step on."""

    first_step: Count
    weights: tuple[NonNegative, ...]


@dataclass(frozen=True)
class DataConfig:
    """Which tokens a run trains and validates on."""

    paths: tuple[str, ...] = ()
    """The [sources](data.md): each the prefix of a `.bin`/`.idx` pair, or a pattern for several."""
    weights: tuple[NonNegative, ...] | None = None
    """The mixture: a weight for each source. By default the sources' sizes."""
    phases: tuple[Phase, ...] = ()
    """Mixtures that take over at later steps: `[{first_step: 1000, weights: [1, 3]}]`."""
    val_paths: tuple[str, ...] = ()
    """The validation sets, named like `data.paths`."""
    val_fraction: BelowOne = 0.01
    """Without `data.val_paths`, this share of each source's end is held out for validation, and at least one
    sequence."""
    separate_documents: bool = False
    """Mask attention, and reset KDA's state, at the start of each document in a packed sequence."""
    skip_steps: tuple[tuple[Count, ...], ...] = ()
    """[Windows of data to leave out](recovery.md#going-back): `[[1001,1050]]`."""
    allow_changes: bool = False
    """Resume although a source has changed or gone."""

    def __post_init__(self) -> None:
        mixtures = {} if self.weights is None else {"data.weights": self.weights}
        mixtures |= {f"data.phases[{i}].weights": phase.weights for i, phase in enumerate(self.phases)}
        for key, weights in mixtures.items():
            require(
                len(weights) == len(self.paths) and any(weights),
                f"{key}={list(weights)} must give a weight to each of the {len(self.paths)} data.paths, not all zero.",
            )
        firsts = [phase.first_step for phase in self.phases]
        require(all(a < b for a, b in pairwise(firsts)), f"data.phases start at steps {firsts}, which must rise.")
        require(
            all(len(window) == 2 and window[0] <= window[1] for window in self.skip_steps),
            f"data.skip_steps={[list(window) for window in self.skip_steps]} must hold pairs of a first and a last "
            "step, such as [[1001,1050]].",
        )

    def weights_at(self, step: int) -> tuple[float, ...] | None:
        return next((phase.weights for phase in reversed(self.phases) if phase.first_step <= step), self.weights)
