"""The `data` section of the configuration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Protocol

from attnres_parallel.runtime.errors import require
from attnres_train.config.traits import History, MayChange
from attnres_train.config.typed import BelowOne, Count, FrozenDict, Natural, NonNegative

Weights = tuple[NonNegative, ...] | dict[str, NonNegative]  # in the sources' order, or by their names


@dataclass(frozen=True, kw_only=True)
class MixturePeriod:
    """A mixture of the sources, from a step or a count of tokens on."""

    first_step: Count | None = None
    after_tokens: Natural | None = None
    weights: Weights


@dataclass(frozen=True)
class DataConfig:
    """Which tokens a run trains and validates on."""

    paths: Annotated[tuple[str, ...], History.UNCHECKED] = ()
    """The [sources](data.md): each the prefix of a `.bin`/`.idx` pair, or a pattern for several."""
    sources: Annotated[dict[str, str], History.UNCHECKED] = FrozenDict()  # noqa: RUF009
    """The same by name, in place of `paths`: `{web: data/web-*, code: data/code}`."""
    weights: Annotated[Weights | None, MayChange.ANY_TIME] = None
    """The mixture: a weight for each source, in order or by name. By default the sources' sizes."""
    phases: tuple[MixturePeriod, ...] = ()
    """Mixtures that take over later: `[{first_step: 1000, weights: [1, 3]}]`, or with `after_tokens`."""
    val_paths: Annotated[tuple[str, ...], History.UNCHECKED] = ()
    """The validation sets, given like `data.paths`."""
    val_sets: Annotated[dict[str, str], History.UNCHECKED] = FrozenDict()  # noqa: RUF009
    """The same by name, in place of `val_paths`."""
    val_fraction: BelowOne = 0.01
    """Without validation sets, this share of each source's end is held out for validation, and at least one
    sequence."""
    separate_documents: Annotated[bool | None, MayChange.ANY_TIME] = None
    """Mask attention, and reset KDA's state, at the start of each document in a packed sequence. By default only in
    the stages that train on [chats](data.md#chats-and-answers)."""
    skip_steps: Annotated[tuple[tuple[Count, ...], ...], History.TIMELESS] = ()
    """[Windows of data to leave out](launching.md#going-back): `[[1001,1050]]`."""
    allow_changes: Annotated[bool, History.TIMELESS] = False
    """Go on although a source has changed or gone, has another tokenizer or chat template, or shares text with
    validation."""

    def __post_init__(self) -> None:
        for listed, named in [("paths", "sources"), ("val_paths", "val_sets")]:
            require(
                not (getattr(self, listed) and getattr(self, named)),
                f"data.{listed} and data.{named} are two ways to say one thing. Keep one, and empty the other.",
            )
        mixtures = {} if self.weights is None else {"data.weights": self.weights}
        mixtures |= {f"data.phases[{i}].weights": phase.weights for i, phase in enumerate(self.phases)}
        names = [name for name, _ in self.training]
        for key, weights in mixtures.items():
            for name in weights if isinstance(weights, dict) else ():
                require(name in names, f"{key} names {name}, but the sources are: {', '.join(names)}. Correct it.")
            require(
                len(self._listed(weights)) == len(names) and any(self._listed(weights)),
                f"{key}={self._listed(weights)} must give a weight to each of the {len(names)} sources, not all zero.",
            )
        require_rising_starts("data.phases", self.phases)
        require(
            all(len(window) == 2 and window[0] <= window[1] for window in self.skip_steps),
            f"data.skip_steps={[list(window) for window in self.skip_steps]} must hold pairs of a first and a last "
            "step, such as [[1001,1050]].",
        )

    @property
    def training(self) -> list[tuple[str, str]]:
        """Each source's name, and its prefix or pattern."""
        return list(self.sources.items()) or _named(self.paths)

    @property
    def validation(self) -> list[tuple[str, str]]:
        return list(self.val_sets.items()) or _named(self.val_paths)

    def weights_at(self, step: int, tokens: int) -> list[float] | None:
        """For the sample that follows so many tokens."""
        weights = next(
            (phase.weights for phase in reversed(self.phases) if has_begun(phase, step, tokens)), self.weights
        )
        return None if weights is None else self._listed(weights)

    def drawn_sources(self) -> set[int]:
        """The numbers of those that have a weight at some time."""
        if self.weights is None:
            return set(range(len(self.training)))
        mixtures = [self.weights, *(phase.weights for phase in self.phases)]
        return {number for weights in mixtures for number, weight in enumerate(self._listed(weights)) if weight}

    def _listed(self, weights: Weights) -> list[float]:
        return [weights.get(name, 0.0) for name, _ in self.training] if isinstance(weights, dict) else list(weights)


class Start(Protocol):
    """A point of the run, given in one of two ways."""

    @property
    def first_step(self) -> int | None: ...

    @property
    def after_tokens(self) -> int | None: ...


def has_begun(start: Start, step: int, tokens: int) -> bool:
    return step >= start.first_step if start.first_step else tokens >= (start.after_tokens or 0)


def require_rising_starts(key: str, starts: Sequence[Start]) -> None:
    steps = [start.first_step for start in starts if start.first_step is not None]
    tokens = [start.after_tokens for start in starts if start.after_tokens is not None]
    require(
        sorted([len(steps), len(tokens)]) == [0, len(starts)],
        f"Each of {key} needs a first_step, or else each an after_tokens. Give all of them the same one of the two.",
    )
    firsts = steps or tokens
    require(
        all(a < b for a, b in pairwise(firsts)),
        f"{key} start at {'steps' if steps else 'tokens'} {firsts}, which must rise.",
    )


def _named(entries: Sequence[str]) -> list[tuple[str, str]]:
    """After their files, unless two have the same name. An entry that is repeated gets a number."""
    files = Counter(Path(entry).name for entry in entries)
    seen: Counter[str] = Counter()
    named = []
    for entry in entries:
        name = Path(entry).name if files[Path(entry).name] == 1 else entry
        seen[entry] += 1
        named.append((name if seen[entry] == 1 else f"{name}#{seen[entry]}", entry))
    return named
