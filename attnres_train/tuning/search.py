"""The search: from a setting that works in every stage, it keeps each change that makes the run faster."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from attnres_parallel.runtime.errors import RunError
from attnres_train.kernels.fast_paths import FastPath
from attnres_train.model.architecture import Recompute
from attnres_train.planning.search import MOST_TOKENS, best_layouts, divisors
from attnres_train.planning.setup import Cluster
from attnres_train.planning.stage_keys import LAYOUT_KEYS, Keys, RecipePart, as_overrides, values_of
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
        parts: Sequence[RecipePart],
        given: Setting,
        kept: Sequence[str],
        tries_fp8: bool,
        cluster: Callable[[], Cluster],
        on_better: Callable[[Setting], None],
    ) -> None:
        """`kept` are keys that must not change. `cluster` has the speeds as the trials so far have shown them."""
        self._bench = bench
        self._parts = sorted(parts, key=lambda part: -part.flops)  # the stage that costs most comes first
        self._given = given
        self._kept = kept
        self._tries_fp8 = tries_fp8
        self._cluster = cluster
        self._on_better = on_better
        self._failed: dict[int, list[Keys]] = {part.number: [] for part in parts}
        self._tried: list[tuple[int, Keys]] = []
        self.best = given
        self.best_trials: dict[int, Trial] = {}  # by stage
        self.given_trials: dict[int, Trial] = {}

    def start(self) -> None:
        """Gives every stage its plain trial, and a setting that works. Neither is cut short by the search's time."""
        plain = self._given
        for part in self._parts:
            plain, trial = self._first_that_works(plain.changed(part.number, plain_keys(plain)), part, "the plain path")
            if trial.status != "ok":
                raise RunError(
                    f"No setting takes a step on the plain path in {part.place}. The last one was {trial.status}: "
                    f"{trial.cause}. trials.json has them all. If it does not fit, launch more ranks."
                )
            self._bench.plain[part.name] = trial
        setting = self._given
        for part in self._parts:
            setting, self.best_trials[part.number] = self._first_that_works(setting, part, "as given")
        if any(trial.status != "ok" for trial in self.best_trials.values()):
            log.warning("warning: the configuration does not work as given, so the search starts from the plain path.")
            setting = plain
            self.best_trials = {part.number: self._bench.plain[part.name] for part in self._parts}
        self._adopt(setting, self.best_trials)

    def improve(self) -> None:
        """In the order of the usual gains. A win may change the others' worth, so it goes round until none wins."""
        main = self._parts[0]
        before = None
        is_first_round = True
        while before != self.best:
            before = self.best
            for part in self._parts:
                if part is not main:
                    self._try(part, self.best.by_stage[main.number])
                self._try_recomputation(part)
                self._try_microbatches(part)
                if is_first_round:
                    self._try_layouts(part)
                if part is main:
                    self._try(main, {"train.compile": not self._value(main, "train.compile")})
                    self._try_fast_paths(main)
                    self._try_back_ends(main)
                if self._cluster().world > 1 and part.config.parallel.engine == "megatron":
                    self._try(part, {"parallel.overlap": not self._value(part, "parallel.overlap")})
            is_first_round = False

    def _first_that_works(self, setting: Setting, part: RecipePart, name: str) -> tuple[Setting, Trial]:
        """If that setting fails, those that need less memory. The last one that was tried, if none works."""
        trial = self._bench.take(setting, part, name, is_needed=True)
        self._tried.append((part.number, trial.keys))
        if setting.keys_in(part.number) == self._given.keys_in(part.number):
            self.given_trials[part.number] = trial
        if trial.status in ("ok", "other numbers", "refused"):
            return setting, trial
        for keys in self._smaller(setting, part):
            smaller = setting.changed(part.number, keys)
            if change := self._change(setting, smaller, part):
                trial = self._bench.take(smaller, part, f"{name}, with {as_overrides(change)}", is_needed=True)
                self._tried.append((part.number, trial.keys))
                if trial.status == "ok":
                    return smaller, trial
        return setting, trial

    def _smaller(self, setting: Setting, part: RecipePart) -> Iterator[Keys]:
        yield {"train.micro_batch": 1}
        yield {"train.micro_batch": 1, "train.recompute": "full"}
        for keys in self._layouts(setting, part):
            yield {**keys, "train.micro_batch": 1, "train.recompute": "full"}

    def _try_recomputation(self, part: RecipePart) -> None:
        """From the least. More than the present can only be faster together with another change."""
        for recompute in get_args(Recompute):
            if recompute == self._value(part, "train.recompute") or self._try(part, {"train.recompute": recompute}):
                return

    def _try_microbatches(self, part: RecipePart) -> None:
        """Up in large strides while that wins, and then the neighbours."""
        config = self._bench.part_under(self.best, part).config
        parallel = config.parallel
        sizes = divisors(math.gcd(*part.batches) // config.layout(self._cluster().world).dp)
        most = max(config.train.micro_batch, MOST_TOKENS * parallel.tp * parallel.cp // config.train.seq_len)
        for factor in (4, 2, 1 / 2):
            while True:
                wanted = self._value(part, "train.micro_batch") * factor
                size = min((size for size in sizes if size <= most), key=lambda size: abs(math.log(size / wanted)))
                if not self._try(part, {"train.micro_batch": size}):
                    break

    def _try_layouts(self, part: RecipePart) -> None:
        for keys in self._layouts(self.best, part):
            self._try(part, keys)

    def _layouts(self, setting: Setting, part: RecipePart) -> list[Keys]:
        """Those that plan ranks best, each with its best microbatch and recomputation."""
        cluster = self._cluster()
        sizes = [key for key in LAYOUT_KEYS if key.startswith("parallel.")]
        if cluster.world == 1 or part.config.parallel.engine != "megatron" or set(sizes) <= set(self._kept):
            return []
        distinct: dict[str, Keys] = {}
        for setup in best_layouts(self._bench.part_under(setting, part).config, cluster, 3 * _LAYOUTS, part.batches):
            keys = values_of(setup.config, LAYOUT_KEYS)
            keys |= {key: self._value(part, key) for key in self._kept if key.startswith("train.") and key in keys}
            if (
                setup.layout.schedule == self._bench.part_under(setting, part).config.layout(cluster.world).schedule
                and keys["parallel.vpp"] == setting.by_stage[part.number]["parallel.vpp"]
            ):
                keys["parallel.schedule"] = setting.by_stage[part.number]["parallel.schedule"]  # which may be `auto`
            if self._change(setting, setting.changed(part.number, keys), part):
                distinct.setdefault(as_overrides(values_of(setup.config, tuple(sizes))), keys)
        return list(distinct.values())[:_LAYOUTS]

    def _try_fast_paths(self, part: RecipePart) -> None:
        """Each by itself, and then together those that were right, since several small gains may pass the noise."""
        config = part.config
        idle = {"fused_max_logit": not config.optim.qk_clip, "fused_experts": "moe" not in config.model.kinds}
        right = set()
        for path in get_args(FastPath):
            if not idle.get(path):
                keys = {"train.fast_paths": sorted(set(self._value(part, "train.fast_paths")) ^ {path})}
                self._try(part, keys)
                if self.best.changed(part.number, keys).keys_in(part.number) not in self._failed[part.number]:
                    right |= {path} & set(keys["train.fast_paths"])
        self._try(part, {"train.fast_paths": sorted(right.union(self._value(part, "train.fast_paths")))})

    def _try_back_ends(self, part: RecipePart) -> None:
        """One name of FP8 means another recipe on each back end, so a run that has FP8 keeps both keys."""
        if self._given.shared["model.fp8"]:
            return
        for backend, recipes in _FP8.items():
            for fp8 in [None, *(recipes if self._tries_fp8 else ())]:
                self._try(part, {"model.backend": backend, "model.fp8": fp8})

    def _try(self, part: RecipePart, keys: Keys) -> bool:
        """Whether that change won. Shared keys must also work in the other stages, and shorten the whole run."""
        setting = self.best.changed(part.number, keys)
        change = self._change(self.best, setting, part)
        own = (part.number, setting.keys_in(part.number))
        if not change or own in self._tried:
            return False
        self._tried.append(own)
        name = as_overrides(change)
        present = self.best_trials[part.number]
        trial = self._bench.take(setting, part, name, present.seconds)
        if trial.status != "ok":
            self._failed[part.number].append(trial.keys)
        if not self._is_faster(trial, present):
            return False
        if trial.seconds > (1 - _CLEAR_GAIN) * present.seconds:
            again = self._bench.take(self.best, part, "the best so far, again")
            # Other work on the machine only ever slows a trial, so the faster timing is the truer.
            present = self.best_trials[part.number] = min(present, again, key=lambda each: each.seconds)
            if not self._is_faster(trial, present):
                return False
            trial = self._bench.take(setting, part, f"{name}, again")
            if not self._is_faster(trial, present):
                return False
        trials = {part.number: trial}
        if change.keys() & set(SHARED_KEYS):
            trials |= {each.number: self._bench.take(setting, each, name) for each in self._parts if each is not part}
            if self._run_seconds(trials) >= self._run_seconds(self.best_trials):
                return False
        self._adopt(setting, trials)
        log.info(f"  Keeping {name}: {present.seconds / trial.seconds:.2f} x as fast")
        return True

    def _is_faster(self, trial: Trial, other: Trial) -> bool:
        return is_faster(trial, other, drift_among(self._bench.taken))

    def _change(self, before: Setting, after: Setting, part: RecipePart) -> Keys:
        """Empty too if it would change a key that is kept."""
        old, new = before.keys_in(part.number), after.keys_in(part.number)
        change = {key: value for key, value in new.items() if value != old[key]}
        return {} if change.keys() & set(self._kept) else change

    def _adopt(self, setting: Setting, trials: dict[int, Trial]) -> None:
        self.best = setting
        self.best_trials |= trials
        for trial in trials.values():
            trial.won = True
        self._on_better(setting)

    def _value(self, part: RecipePart, key: str) -> Any:
        return self.best.keys_in(part.number)[key]

    def _run_seconds(self, trials: dict[int, Trial]) -> float:
        return run_seconds(self._parts, trials)


def run_seconds(parts: Sequence[RecipePart], trials: dict[int, Trial]) -> float:
    """Of the whole run at those trials' speeds."""
    return sum(trials[part.number].seconds * part.tokens / part.stretches[-1].step_tokens for part in parts)
