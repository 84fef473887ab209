"""Runs the callbacks that a configuration names. A fault in one ends the run on all ranks, and loses no step."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import RunError
from attnres_parallel.runtime.watchdog import Watchdog
from attnres_train.checkpoint.progress import Progress
from attnres_train.config.secrets import concealed, revealed
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.training.callbacks.base import TrainerCallback
from attnres_train.training.step import Step
from attnres_train.training.user_callback import Callback, callback_classes

log = logging.getLogger(__name__)


class _View:
    """The `TrainerView` that a user's callback gets."""

    def __init__(self, progress: Progress, config: Config, rank: int) -> None:
        self._progress = progress
        self.config = config
        self.rank = rank
        self.latest: Step | None = None
        self.stop_request: str | None = None

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def metrics(self) -> Mapping[str, float]:
        return MappingProxyType(self.latest.metrics if self.latest else {})

    def log(self, metrics: Mapping[str, float]) -> None:
        if self.latest is None:
            raise ValueError("trainer.log needs a step. Call it in after_step")
        if taken := metrics.keys() & self.latest.metrics.keys():
            raise ValueError(f"this step has a metric {min(taken)} already. Give yours another name")
        self.latest.metrics |= {str(name): float(value) for name, value in metrics.items()}
        self.latest.has_news = True

    def stop(self, reason: str = "") -> None:
        self.stop_request = f"callback: {reason}" if reason else "callback"


class UserCallbacks(TrainerCallback):
    """All of a run's `callbacks` as one. They live through all of its periods, and keep their state in `progress`."""

    def __init__(self, recipe: Recipe, progress: Progress, control: Control, watchdog: Watchdog) -> None:
        self._recipe = recipe
        self._states = progress.callbacks
        self._control = control
        self._watchdog = watchdog
        self._view = _View(progress, recipe.at(progress.step + 1).config, control.rank)
        self._callbacks: dict[str, Callback] = {}
        for name, (callback_class, arguments) in callback_classes(recipe.config).items():
            with self._guarded(name):
                self._callbacks[name] = callback_class(**arguments)
                if name in self._states:
                    self._callbacks[name].load_state_dict(revealed(self._states[name]))

    def on_start(self) -> None:
        self._call("on_start")

    def after_step(self, step: Step) -> None:
        if not self._callbacks:
            return
        view, control = self._view, self._control
        view.latest, view.config = step, self._recipe.at(step.number).config
        self._watchdog.expect_progress_within(view.config.run.slow_timeout_seconds)
        self._call("after_step")
        step.has_news = bool(control.largest(int(step.has_news)))
        asking_rank = control.largest(control.rank if view.stop_request else -1)
        if asking_rank >= 0:
            step.stop_reason = control.from_rank(asking_rank, view.stop_request)

    def on_end(self) -> None:
        self._call("on_end")

    def _call(self, hook: str) -> None:
        for name, callback in self._callbacks.items():
            with self._guarded(name):
                getattr(callback, hook)(self._view)
                state = json.loads(json.dumps(callback.state_dict()))  # fails now, and not in a save
                self._states[name] = concealed(state)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        with self._control.error_guard():
            try:
                yield
            except Exception as error:
                log.warning(f"callbacks.{name} failed:", exc_info=True)
                raise RunError(
                    f"callbacks.{name} failed with {type(error).__name__}: {concealed(str(error))}. No step is lost. "
                    f"Correct it, or leave it out with callbacks.{name}=null, and the run goes on."
                ) from None
