"""Sorts runs into experiments, whose runs are seeds of one another, and experiments into schemes and sizes."""

import json
import math
import re
import statistics
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from attnres_train.config.typed import flatten
from attnres_train.report.runs import Run
from attnres_train.schema.keys import is_non_semantic

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Settings = tuple[tuple[str, str], ...]  # dotted keys, with their values as text

_NAME, _BLOCK_SIZE = "residual.name", "residual.block_size"
_INIT_FROM, _FORK_FROM = "checkpoint.init_from", "checkpoint.fork_from"
_FIRST = itemgetter(0)
_QUERY_RATE = "residual.query_lr_multiplier"  # a setting of a scheme, and no other scheme
PEAK_QUERY_RATE = "query rate"  # which a study puts in its place
_MOST_KEYS_IN_A_LABEL = 4


@dataclass(frozen=True)
class Spread:
    """A figure over several seeds."""

    mean: float
    std: float | None  # the sample standard deviation; None for one run
    count: int


@dataclass(frozen=True, eq=False)
class Experiment:
    """Runs that differ only in their seeds."""

    number: int
    label: str
    scheme: str
    settings: Settings  # its scheme's name, and the keys in which experiments differ
    runs: list[Run]

    @property
    def title(self) -> str:
        return f"#{self.number} {self.label}"

    @property
    def size(self) -> Settings:
        return _size(self.settings)

    @property
    def is_prenorm(self) -> bool:
        return (_NAME, "prenorm") in self.settings

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.finished]

    @property
    def budget(self) -> tuple[float, Settings]:
        """Its tokens, and what they are. Only experiments that agree in these are settings of one another."""
        tokens = self.final("tokens")
        planned = self.runs[0].config.get("train.tokens")  # which each size of batch rounds up in its own way
        data = tuple(item for item in self.settings if item[0].startswith(("data.", "train.seq_len", _INIT_FROM)))
        return planned or (tokens.mean if tokens else 0), data

    def by_seed(self, metric: str) -> dict[str, float]:
        """Returns the finite final values. Runs that share a seed count as one."""
        finals = [(run.seed, value) for run in self.finished if math.isfinite(value := run.final(metric) or math.nan)]
        return {seed: statistics.fmean(value for _, value in runs) for seed, runs in grouped(finals, _FIRST).items()}

    def failures(self, metric: str) -> int:
        """Returns the number of its runs that have diverged."""
        return sum(run.diverged or (run.finished and math.isnan(run.final(metric) or 0)) for run in self.runs)

    def final(self, metric: str) -> Spread | None:
        values = [value for run in self.finished if (value := run.final(metric)) is not None and math.isfinite(value)]
        if not values:
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


def group_runs(runs: Sequence[Run]) -> list[Experiment]:
    """In order of size, with PreNorm first at each."""
    relevant = {run: _relevant(run.config) | _origin(run) for run in runs}
    values = grouped((item for settings in relevant.values() for item in settings.items()), lambda item: item[0])
    # A key that older runs lack splits nothing, unless the runs that have it disagree.
    keys = [_NAME, *(key for key, items in values.items() if len(set(items)) > 1 and key != _NAME)]
    seeds = grouped(runs, lambda run: tuple((key, relevant[run][key]) for key in keys if key in relevant[run]))
    order = sorted(seeds, key=lambda s: (_natural(_size(s)), (_NAME, "prenorm") not in s, _natural(s)))
    labels = labels_of(order)
    schemes = _schemes(order)
    return [Experiment(i, labels[s], schemes[s], s, seeds[s]) for i, s in enumerate(order, start=1)]


def best_of(experiments: Sequence[Experiment], metric: str) -> Experiment:
    """Returns the one with the lowest loss, after those that never diverged. Each must have a final loss.

    They may have different seeds, so each loss is fitted as its experiment's part plus its seed's.
    """
    finals = [(index, *item) for index, rival in enumerate(experiments) for item in rival.by_seed(metric).items()]
    seeds = sorted({seed for _, seed, _ in finals})
    design = np.zeros((len(finals), len(experiments) + len(seeds)))
    for row, (index, seed, _) in enumerate(finals):
        design[row, [index, len(experiments) + seeds.index(seed)]] = 1
    # Where no seed links two experiments, this weak pull on the seeds' parts makes their means decide.
    prior = 1e-3 * np.eye(design.shape[1])[len(experiments) :]
    losses = [*(loss for _, _, loss in finals), *[0.0] * len(seeds)]
    parts = np.linalg.lstsq(np.vstack([design, prior]), losses, rcond=None)[0]
    ranks = [(rival.failures(metric) > 0, parts[index]) for index, rival in enumerate(experiments)]
    return experiments[ranks.index(min(ranks))]


def prenorm_twin(experiment: Experiment, experiments: Sequence[Experiment]) -> Experiment | None:
    """The experiment that differs only in having plain residuals."""

    def backbone(other: Experiment) -> Settings:
        return tuple(item for item in other.settings if not item[0].startswith(("residual.", PEAK_QUERY_RATE)))

    twins = (other for other in experiments if other.is_prenorm and backbone(other) == backbone(experiment))
    return None if experiment.is_prenorm else next(twins, None)


def size_labels(experiments: Sequence[Experiment]) -> dict[Settings, str]:
    return labels_of(list(grouped(experiments, lambda experiment: experiment.size)))


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _relevant(config: dict[str, Any]) -> dict[str, str]:
    ignored = {"run.seed", *([] if config[_NAME] == "block" else [_BLOCK_SIZE])}
    if config[_NAME] == "prenorm":  # it has no options
        ignored |= {key for key in config if key.startswith("residual.") and key != _NAME}
    if config.get("train.tokens"):  # from which the steps follow
        ignored.add("train.steps")
    settings = {k: _text(v) for k, v in config.items() if k not in ignored and not is_non_semantic(k) and v != {}}
    if earlier := config.get("history.earlier"):
        changes = (
            f"{key}={_text(value)} until step {period['until_step']}"
            for period in earlier
            for key, value in flatten(period["keys"]).items()
        )
        settings["history.earlier"] = "; ".join(changes)
    return settings


def _origin(run: Run) -> dict[str, str]:
    """Names the run that this one began from without its path, where each seed and scheme has a parent of its own."""
    if origin := run.config.get(_FORK_FROM):  # a fork has its parent's seed and model, and `history` has the rest
        step = None if run.config.get("history.earlier") else re.search(r"step_0*(\d+)/?$", str(origin))
        return {_FORK_FROM: f"step {step[1]} of its own run" if step else "its own run"}
    if run.parent and str(run.parent.get("run.seed")) == run.seed:
        settings = [
            item for item in _relevant(run.parent).items() if not item[0].startswith(("residual.", "checkpoint."))
        ]
        step = re.search(r"step_\d+(?=/?$)", str(run.config[_INIT_FROM]))
        return {_INIT_FROM: f"its own run {zlib.crc32(repr(settings).encode()):08x}{f', {step[0]}' if step else ''}"}
    return {}


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.14g}"  # so that 1.0 equals 1
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _size(settings: Settings) -> Settings:
    return tuple(item for item in settings if item[0].startswith("model."))


def _natural(settings: Settings) -> list[tuple[str, float, str]]:
    """Sorts 8 ahead of 16."""

    def number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return math.inf

    return [(key, number(text), text) for key, text in settings]


def labels_of(all_settings: Sequence[Settings]) -> dict[Settings, str]:
    """Every key that differs. Where those are many, as on a ladder of sizes, only enough to tell them apart."""

    def label(settings: Settings, keys: Sequence[str]) -> str:
        return ", ".join(text if key == _NAME else f"{key}={text}" for key, text in settings if key in keys)

    def distinct(keys: Sequence[str]) -> int:
        return len({label(settings, keys) for settings in all_settings})

    keys = list(dict.fromkeys(key for settings in all_settings for key, _ in settings))
    if len(keys) > _MOST_KEYS_IN_A_LABEL:
        for key in reversed([key for key in keys if key != _NAME]):
            fewer = [other for other in keys if other != key]
            keys = fewer if distinct(fewer) == len(all_settings) else keys
    return {settings: label(settings, keys) for settings in all_settings}


def _schemes(all_settings: Sequence[Settings]) -> dict[Settings, str]:
    def options(settings: Settings) -> Settings:
        return tuple(
            item for item in settings if item[0].startswith("residual.") and item[0] not in (_BLOCK_SIZE, _QUERY_RATE)
        )

    families = grouped(all_settings, options)
    schemes: dict[Settings, str] = {}
    for family, name in labels_of(list(families)).items():
        ladders = _block_ladders(families[family])
        for ladder in ladders:
            block_sizes = "/".join(dict.fromkeys(map(_block_size, ladder)))
            schemes |= dict.fromkeys(ladder, f"{name}, {_BLOCK_SIZE}={block_sizes}" if len(ladders) > 1 else name)
    return schemes


def _block_ladders(family: Sequence[Settings]) -> list[list[Settings]]:
    """A scheme's block size may grow with the model, but two block sizes on one model are two schemes.

    If every model has equally many, the smallest of each make one scheme, and so on. If not, equal ones do.
    """
    choices = {
        size: sorted(set(map(_block_size, members)), key=lambda text: _natural(((_BLOCK_SIZE, text),)))
        for size, members in grouped(family, _size).items()
    }
    if len(set(map(len, choices.values()))) > 1:
        return list(grouped(family, _block_size).values())
    return list(grouped(family, lambda settings: choices[_size(settings)].index(_block_size(settings))).values())


def _block_size(settings: Settings) -> str:
    return dict(settings).get(_BLOCK_SIZE, "")
