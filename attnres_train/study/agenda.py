"""Which runs a study needs next. It follows from the results so far, so every job that works on the study agrees."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from attnres_train.query_rate import MAX_QUERY_LR

TUNING_SEED = 1000  # none of those that are compared, or a tuned arm's best luck would count
BASELINE = "prenorm"
MOST_SEEDS = 100
_LR_FACTOR, _QUERY_FACTOR = 2, 4  # between neighbours on a grid
_MOST_ON_A_GRID = 7


def _default_query_lr(lr: float) -> float:
    return min(lr, MAX_QUERY_LR)


class StudyRun(NamedTuple):
    """One run of a study. Equal ones share a folder, so none is trained twice."""

    width: int
    scheme: str
    lr: float
    query_lr: float | None  # None where it is not tuned
    seed: int

    @property
    def query_lr_multiplier(self) -> float | None:
        """None where the default gives the queries their rate."""
        if self.query_lr in (None, _default_query_lr(self.lr)):
            return None
        return float(f"{(self.query_lr or 0) / self.lr:.6g}")

    def lengthened(self, times: float) -> "StudyRun":
        """Returns the rates for a run of `times` as many steps, which fall with its root.

        At the short run's rate PreNorm suffers more than AttnRes, which would then seem to gain more than it does.
        """
        if times <= 1:
            return self
        lr = float(f"{self.lr / math.sqrt(times):.3g}")
        if self.query_lr is None:
            return self._replace(lr=lr)
        factor, default = self.query_lr_multiplier, _default_query_lr(lr)
        query_lr = default if factor is None else float(f"{lr * factor:.6g}")
        if self.query_lr > _default_query_lr(self.lr):  # it beat the default, which falls more slowly
            query_lr = max(query_lr, default)
        return self._replace(lr=lr, query_lr=query_lr)

    @property
    def folder(self) -> str:
        queries = "" if self.query_lr is None else f"-queries{self.query_lr:g}"
        group = "tuning" if self.seed == TUNING_SEED else "ladder"
        return f"{group}/width{self.width}-{self.scheme}-lr{self.lr:g}{queries}-seed{self.seed}"


# A run's final validation loss, which is infinite if it diverged. None if it has not ended.
LossOf = Callable[[StudyRun], float | None]


class Agenda:
    """Tunes the baseline's rate, then each other scheme's queries and rate, and then climbs the ladder."""

    def __init__(
        self, steps: Mapping[int, int], schemes: Mapping[str, bool], seeds: int, first_lr: float, loss_of: LossOf
    ) -> None:
        """`steps` are by width. `schemes` says of each scheme but the baseline whether to tune its queries' rate."""
        smallest = min(steps)
        self._loss_of = loss_of
        self.pending: list[StudyRun] = []
        self.notes: list[str] = []
        self.best: dict[str, StudyRun] = {}  # by scheme, once it is tuned
        baseline = self._best_on_grid(StudyRun(smallest, BASELINE, first_lr, None, TUNING_SEED), "lr", _LR_FACTOR)
        if not baseline:
            return
        self.best[BASELINE] = baseline
        for scheme, tunes_queries in schemes.items():
            run: StudyRun | None = baseline._replace(scheme=scheme)
            if run and tunes_queries:
                run = self._best_on_grid(run._replace(query_lr=_default_query_lr(run.lr)), "query_lr", _QUERY_FACTOR)
            if run and (run := self._best_on_grid(run, "lr", _LR_FACTOR)):
                self.best[scheme] = run
        # Pairs finish together, and small sizes first, so that an unfinished study already says something.
        ladder = [
            best.lengthened(steps[width] / steps[smallest])._replace(width=width, seed=seed)
            for width in sorted(steps)
            for seed in range(seeds)
            for best in self.best.values()
        ]
        self.pending += [run for run in ladder if loss_of(run) is None]

    def _best_on_grid(self, start: StudyRun, field: str, factor: int) -> StudyRun | None:
        """The grid grows while its best value is at an edge. Returns None while it waits for runs."""
        low, high = -1, 1
        while True:
            grid = [
                start._replace(**{field: float(f"{getattr(start, field) * factor**power:.6g}")})  # type: ignore[arg-type]
                for power in range(low, high + 1)
            ]
            losses = {run: loss for run in grid if (loss := self._loss_of(run)) is not None}
            if len(losses) < len(grid):
                self.pending += [run for run in grid if run not in losses]
                return None
            best = min(grid, key=losses.__getitem__)  # if all have diverged, that is the lowest
            if best not in (grid[0], grid[-1]):
                return best
            if len(grid) == _MOST_ON_A_GRID:
                rate = "rate" if field == "lr" else "query rate"
                self.notes.append(f"The best {rate} of {start.scheme} is at the edge of its grid, so may lie beyond.")
                return best
            low, high = (low - 1, high) if best == grid[0] else (low, high + 1)


def most_tuning_runs(schemes: Mapping[str, bool]) -> int:
    """A scheme's two grids share one run."""
    return _MOST_ON_A_GRID * (1 + len(schemes)) + (_MOST_ON_A_GRID - 1) * sum(schemes.values())
