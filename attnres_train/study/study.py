"""A study's folder: its plan in `study.json`, its runs, and what they have found so far."""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnres_parallel.roles import Role
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import as_plain, build, flatten
from attnres_train.files.disk import replace_text, require_format, require_writable, try_to_lock, writing
from attnres_train.monitor.run_folder import read_status
from attnres_train.report.runs import load_runs
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import scheme_for
from attnres_train.schema.config import Config
from attnres_train.schema.keys import is_non_semantic
from attnres_train.schema.recipe import Recipe
from attnres_train.study.agenda import BASELINE, Agenda, StudyRun, most_tuning_runs
from attnres_train.study.ladder import Ladder, plan_ladder, small_run

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Request:
    """The command's flags."""

    budget: float
    sizes: int
    seeds: int
    schemes: tuple[str, ...]  # beside the baseline
    keep_query_rate: bool = False


class Study:
    """The first job plans the ladder, and later ones take it from the folder, whatever their number of ranks."""

    def __init__(self, target: Config, request: Request, folder: Path, ranks: int) -> None:
        self.target = target
        self.request = request
        self.folder = folder
        self._ranks = ranks
        self.schemes = {scheme: self._has_queries(scheme) and not request.keep_query_rate for scheme in request.schemes}
        self._losses: dict[StudyRun, float] = {}
        runs = (1 + len(self.schemes)) * request.seeds, most_tuning_runs(self.schemes)
        self.ladder = self._stored_ladder() or plan_ladder(target, request.budget, request.sizes, *runs, ranks)
        self.cost = self.ladder.cost(*runs)
        require(
            self.cost <= request.budget,
            f"With {request.seeds} seeds, the study in {folder} costs up to {1.005 * self.cost:.3g} FLOPs in all. "
            "Raise --budget to that.",
        )

    def create(self) -> None:
        """Jobs that start at once all write the same plan."""
        require_writable(self.folder, f"--out {self.folder}")
        with writing(self.folder):
            (self.folder / ".claims").mkdir(parents=True, exist_ok=True)
        with self.claim("study.json") as is_mine:
            if is_mine and not self._stored_ladder():
                record = {
                    "format_version": FORMAT_VERSION,
                    "request": self._identity(),
                    "ladder": as_plain(self.ladder),
                }
                replace_text(self.folder / "study.json", json.dumps(record, indent=1) + "\n")

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Gives whether this job got it. Another job may take it once this one has let go, or has died."""
        with writing(self.folder):
            lock = (self.folder / ".claims" / name.replace("/", "-")).open("ab")
        with lock:
            yield try_to_lock(lock)

    def agenda(self) -> Agenda:
        steps = {rung.width: rung.steps for rung in self.ladder.rungs}
        return Agenda(steps, self.schemes, self.request.seeds, self.target.optim.lr, self.loss_of)

    def config_of(self, run: StudyRun) -> Config:
        (rung,) = (rung for rung in self.ladder.rungs if rung.width == run.width)
        config = small_run(self.target, self.ladder, rung, self._ranks)
        residual = self._residual(run.scheme)
        config = replace(
            config,
            residual=replace(residual, query_lr_multiplier=run.query_lr_multiplier) if run.query_lr else residual,
            optim=replace(config.optim, lr=run.lr),
            run=replace(config.run, seed=run.seed, dir=str(self.folder / run.folder)),
        )
        return Recipe(config).config

    def loss_of(self, run: StudyRun) -> float | None:
        folder = self.folder / run.folder
        is_over = read_status(folder).get("state") in ("finished", "failed")
        if run not in self._losses and is_over and (folder / "metrics.jsonl").exists():
            (logged,) = load_runs([folder])
            if logged.finished or logged.diverged:
                loss = logged.final("val_loss") if logged.finished else None
                self._losses[run] = math.inf if loss is None or math.isnan(loss) else loss
        return self._losses.get(run)

    def _residual(self, scheme: str) -> ResidualConfig:
        """The target's own scheme keeps its options."""
        given = self.target.residual
        if scheme == given.name and scheme != BASELINE:
            return given
        rate = None if scheme == BASELINE else given.query_lr_multiplier
        return ResidualConfig(name=scheme, block_size=given.block_size, kernels=given.kernels, query_lr_multiplier=rate)

    def _has_queries(self, scheme: str) -> bool:
        weights = scheme_for(self._residual(scheme), self.target.model).weights(self.target.model.sublayers)
        return any(weight.role is Role.QUERY for weight in weights.values())

    def _identity(self) -> dict[str, Any]:
        keys = {key: value for key, value in flatten(as_plain(self.target)).items() if not is_non_semantic(key)}
        flags = {f"--{name.replace('_', '-')}": value for name, value in as_plain(self.request).items()}
        return flags | {key: zlib.crc32(json.dumps(value).encode()) for key, value in keys.items()}

    def _stored_ladder(self) -> Ladder | None:
        path = self.folder / "study.json"
        if not path.exists():
            for name in ("tuning", "ladder", "report"):
                require(not (self.folder / name).exists(), f"{self.folder / name} is no study's. Choose another --out.")
            return None
        try:
            record = json.loads(path.read_bytes())
            require_format(path, record["format_version"], FORMAT_VERSION)
            differing = [key for key, value in self._identity().items() if record["request"].get(key, value) != value]
            if self.request.seeds > record["request"]["--seeds"]:  # a verdict may ask for more, on the same ladder
                differing = [key for key in differing if key not in ("--seeds", "--budget")]
            stored = record["ladder"]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not the plan of a study. Move it, or choose another --out.") from None
        if differing:
            name = differing[0].replace("--schemes", "--scheme")
            raise InputError(f"{self.folder} holds a study with another {name}. Choose another --out.")
        return build(Ladder, stored)
