"""The search: from a setting that works in every stage, it keeps each change that makes the run faster."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from attnres_parallel.runtime.errors import RunError
from attnres_train.kernels.fast_paths import FastPath
from attnres_train.model.architecture import Recompute
from attnres_train.planning.measured import Measured
from attnres_train.planning.search import MOST_TOKENS, best_layouts, divisors
from attnres_train.planning.setup import Cluster
from attnres_train.planning.stage_keys import LAYOUT_KEYS, Keys, PlannedPeriod, as_overrides, values_of
from attnres_train.tuning.bench import Bench
from attnres_train.tuning.setting import SHARED_KEYS, Setting, plain_keys
from attnres_train.tuning.verdicts import Trial, drift_among, is_faster

log = logging.getLogger(__name__)

_LAYOUTS = 3  # that are tried of plan's best, in each stage
_CLEAR_GAIN = 1 / 3  # a smaller one is timed again on both sides, since a machine's speed drifts between trials
_FP8 = {"torch": ["current"], "te": ["current", "delayed", "block"]}


class Search:
    """`best` has had real steps in every stage, whenever `on_better` is called."""

    def __init__(
        self,
        bench: Bench,
        periods: Sequence[PlannedPeriod],
        given: Setting,
        kept: Sequence[str],
        tries_fp8: bool,
        speeds: Callable[[Setting], Measured],
        on_better: Callable[[Setting], None],
    ) -> None:
        """`kept` are keys that must not change. `speeds` are those that the trials so far have shown."""
        self._bench = bench
        self._periods = sorted(periods, key=lambda period: -period.flops)  # the stage that costs most comes first
        self._given = given
        self._kept = kept
        self._tries_fp8 = tries_fp8
        self._speeds = speeds
        self._on_better = on_better
        self._failed: dict[int, list[Keys]] = {period.number: [] for period in periods}
        self._tried: list[tuple[int, Keys]] = []
        self.best = given
        self.best_trials: dict[int, Trial] = {}  # by stage
        self.given_trials: dict[int, Trial] = {}

    def start(self) -> None:
        """Gives every stage its plain trial, and a setting that works. Neither is cut short by the search's time."""
        plain = self._given
        for period in self._periods:
            plain, trial = self._first_that_works(
                plain.changed(period.number, plain_keys(plain)), period, "the plain path"
            )
            if trial.status != "ok":
                raise RunError(
                    f"No setting takes a step on the plain path in {period.place}. The last one was {trial.status}: "
                    f"{trial.cause}. trials.json has them all. If it does not fit, launch more ranks."
                )
            self._bench.plain[period.name] = trial
        setting = self._given
        for period in self._periods:
            setting, self.best_trials[period.number] = self._first_that_works(setting, period, "as given")
        if any(trial.status != "ok" for trial in self.best_trials.values()):
            log.warning("warning: the configuration does not work as given, so the search starts from the plain path.")
            setting = plain
            self.best_trials = {period.number: self._bench.plain[period.name] for period in self._periods}
        self._adopt(setting, self.best_trials)

    def improve(self) -> None:
        """Tries the largest usual gains first. A win may change the others' worth, so it goes round until none wins."""
        main = self._periods[0]
        before = None
        is_first_round = True
        while before != self.best:
            before = self.best
            for period in self._periods:
                if period is not main:
                    self._try(period, self.best.by_stage[main.number])
                self._try_recomputation(period)
                self._try_microbatches(period)
                if is_first_round:
                    self._try_layouts(period)
                if period is main:
                    self._try(main, {"train.compile": not self._value(main, "train.compile")})
                    self._try_fast_paths(main)
                    self._try_back_ends(main)
                if self._cluster().world > 1 and period.config.parallel.engine == "megatron":
                    self._try(period, {"parallel.overlap": not self._value(period, "parallel.overlap")})
            is_first_round = False

    def _first_that_works(self, setting: Setting, period: PlannedPeriod, name: str) -> tuple[Setting, Trial]:
        """If that setting fails, it tries smaller ones. The last one that was tried, if none works."""
        trial = self._bench.take(setting, period, name, is_needed=True)
        self._tried.append((period.number, trial.keys))
        if setting.keys_in(period.number) == self._given.keys_in(period.number):
            self.given_trials[period.number] = trial
        if trial.status in ("ok", "other numbers", "refused"):
            return setting, trial
        for keys in self._smaller(setting, period):
            smaller = setting.changed(period.number, keys)
            if change := self._change(setting, smaller, period):
                trial = self._bench.take(smaller, period, f"{name}, with {as_overrides(change)}", is_needed=True)
                self._tried.append((period.number, trial.keys))
                if trial.status == "ok":
                    return smaller, trial
        return setting, trial

    def _smaller(self, setting: Setting, period: PlannedPeriod) -> Iterator[Keys]:
        yield {"train.micro_batch": 1}
        yield {"train.micro_batch": 1, "train.recompute": "full"}
        for keys in self._layouts(setting, period):
            yield {**keys, "train.micro_batch": 1, "train.recompute": "full"}

    def _try_recomputation(self, period: PlannedPeriod) -> None:
        """It begins with the least. More than the present can only be faster together with another change."""
        for recompute in get_args(Recompute):
            if recompute == self._value(period, "train.recompute") or self._try(period, {"train.recompute": recompute}):
                return

    def _try_microbatches(self, period: PlannedPeriod) -> None:
        """Goes up in large strides while that wins, and then tries the neighbours."""
        config = self._bench.period_under(self.best, period).config
        parallel = config.parallel
        sizes = divisors(math.gcd(*period.batches) // config.layout(self._cluster().world).dp)
        most = max(config.train.micro_batch, MOST_TOKENS * parallel.tp * parallel.cp // config.train.seq_len)
        for factor in (4, 2, 1 / 2):
            while True:
                wanted = self._value(period, "train.micro_batch") * factor
                size = min((size for size in sizes if size <= most), key=lambda size: abs(math.log(size / wanted)))
                if not self._try(period, {"train.micro_batch": size}):
                    break

    def _try_layouts(self, period: PlannedPeriod) -> None:
        for keys in self._layouts(self.best, period):
            self._try(period, keys)

    def _layouts(self, setting: Setting, period: PlannedPeriod) -> list[Keys]:
        """Returns the layouts that plan ranks best, each with its best microbatch and recomputation."""
        cluster = self._cluster()
        sizes = [key for key in LAYOUT_KEYS if key.startswith("parallel.")]
        if cluster.world == 1 or period.config.parallel.engine != "megatron" or set(sizes) <= set(self._kept):
            return []
        distinct: dict[str, Keys] = {}
        for setup in best_layouts(
            self._bench.period_under(setting, period).config, cluster, 3 * _LAYOUTS, period.batches
        ):
            keys = values_of(setup.config, LAYOUT_KEYS)
            keys |= {key: self._value(period, key) for key in self._kept if key.startswith("train.") and key in keys}
            if (
                setup.layout.schedule == self._bench.period_under(setting, period).config.layout(cluster.world).schedule
                and keys["parallel.vpp"] == setting.by_stage[period.number]["parallel.vpp"]
            ):
                keys["parallel.schedule"] = setting.by_stage[period.number]["parallel.schedule"]  # which may be `auto`
            if self._change(setting, setting.changed(period.number, keys), period):
                distinct.setdefault(as_overrides(values_of(setup.config, tuple(sizes))), keys)
        return list(distinct.values())[:_LAYOUTS]

    def _try_fast_paths(self, period: PlannedPeriod) -> None:
        """Each by itself, and then together those that were right, since several small gains may pass the noise."""
        config = period.config
        idle = {"fused_max_logit": not config.optim.qk_clip, "fused_experts": "moe" not in config.model.kinds}
        right = set()
        for path in get_args(FastPath):
            if not idle.get(path):
                keys = {"train.fast_paths": sorted(set(self._value(period, "train.fast_paths")) ^ {path})}
                self._try(period, keys)
                if self.best.changed(period.number, keys).keys_in(period.number) not in self._failed[period.number]:
                    right |= {path} & set(keys["train.fast_paths"])
        self._try(period, {"train.fast_paths": sorted(right.union(self._value(period, "train.fast_paths")))})

    def _try_back_ends(self, period: PlannedPeriod) -> None:
        """One name of FP8 means another recipe on each back end, so a run that has FP8 keeps both keys."""
        if self._given.shared["model.fp8"]:
            return
        for backend, recipes in _FP8.items():
            for fp8 in [None, *(recipes if self._tries_fp8 else ())]:
                self._try(period, {"model.backend": backend, "model.fp8": fp8})

    def _try(self, period: PlannedPeriod, keys: Keys) -> bool:
        """Whether that change won. Shared keys must also work in the other stages, and shorten the whole run."""
        setting = self.best.changed(period.number, keys)
        change = self._change(self.best, setting, period)
        attempt = (period.number, setting.keys_in(period.number))
        if not change or attempt in self._tried:
            return False
        self._tried.append(attempt)
        name = as_overrides(change)
        present = self.best_trials[period.number]
        trial = self._bench.take(setting, period, name, present.seconds)
        if trial.status != "ok":
            self._failed[period.number].append(trial.keys)
        if not self._is_faster(trial, present):
            return False
        if trial.seconds > (1 - _CLEAR_GAIN) * present.seconds:
            again = self._bench.take(self.best, period, "the best so far, again")
            # Other work on the machine only ever slows a trial, so the faster timing is the truer.
            present = self.best_trials[period.number] = min(present, again, key=lambda timing: timing.seconds)
            if not self._is_faster(trial, present):
                return False
            trial = self._bench.take(setting, period, f"{name}, again")
            if not self._is_faster(trial, present):
                return False
        trials = {period.number: trial}
        if change.keys() & set(SHARED_KEYS):
            trials |= {
                other.number: self._bench.take(setting, other, name) for other in self._periods if other is not period
            }
            if self._run_seconds(trials) >= self._run_seconds(self.best_trials):
                return False
        self._adopt(setting, trials)
        log.info(f"  Keeping {name}: {present.seconds / trial.seconds:.2f} x as fast")
        return True

    def _is_faster(self, trial: Trial, other: Trial) -> bool:
        return is_faster(trial, other, drift_among(self._bench.taken))

    def _change(self, before: Setting, after: Setting, period: PlannedPeriod) -> Keys:
        """Empty too if it would change a key that is kept."""
        old, new = before.keys_in(period.number), after.keys_in(period.number)
        change = {key: value for key, value in new.items() if value != old[key]}
        return {} if change.keys() & set(self._kept) else change

    def _adopt(self, setting: Setting, trials: dict[int, Trial]) -> None:
        self.best = setting
        self.best_trials |= trials
        for trial in trials.values():
            trial.won = True
        self._on_better(setting)

    def _cluster(self) -> Cluster:
        return Cluster.of(self._speeds(self.best))

    def _value(self, period: PlannedPeriod, key: str) -> Any:
        return self.best.keys_in(period.number)[key]

    def _run_seconds(self, trials: dict[int, Trial]) -> float:
        return run_seconds(self._periods, trials)


def run_seconds(periods: Sequence[PlannedPeriod], trials: dict[int, Trial]) -> float:
    """Returns the length of the whole run at those trials' speeds."""
    return sum(trials[period.number].seconds * period.tokens / period.step_ranges[-1].step_tokens for period in periods)
