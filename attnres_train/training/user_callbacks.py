"""Runs the callbacks that a configuration names. A fault in one ends the run on all ranks, and loses no step."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import RunError
from attnres_train.config import targets
from attnres_train.config.secrets import concealed, revealed
from attnres_train.schema.config import Config
from attnres_train.training.callback import Callback, TrainerView

log = logging.getLogger(__name__)


class CallbackError(RunError):
    """All ranks raise it, between steps."""


def callback_classes(config: Config) -> dict[str, tuple[Any, dict[str, Any]]]:
    """With the arguments of each."""
    found = {name: targets.split(section) for name, section in config.callbacks.items()}
    return {
        name: (targets.target_class(f"callbacks.{name}", target, Callback, arguments), arguments)
        for name, (target, arguments) in found.items()
    }


class UserCallbacks(Callback):
    """All of them as one callback. `states` is the part of the run's progress that checkpoints keep for them."""

    def __init__(self, config: Config, states: dict[str, Any], control: Control) -> None:
        self._states = states
        self._control = control
        self._callbacks: dict[str, Callback] = {}
        for name, (own, arguments) in callback_classes(config).items():
            with self._guarded(name):
                self._callbacks[name] = own(**arguments)
                if name in states:
                    self._callbacks[name].load_state_dict(revealed(states[name]))

    def on_start(self, trainer: TrainerView) -> None:
        self._call("on_start", trainer)

    def after_step(self, trainer: TrainerView) -> None:
        self._call("after_step", trainer)

    def on_end(self, trainer: TrainerView) -> None:
        self._call("on_end", trainer)

    def _call(self, hook: str, trainer: TrainerView) -> None:
        for name, callback in self._callbacks.items():
            with self._guarded(name):
                getattr(callback, hook)(trainer)
                state = json.loads(json.dumps(callback.state_dict()))  # fails now, and not in a save
                self._states[name] = concealed(state)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        with self._control.together():
            try:
                yield
            except Exception as error:
                log.warning(f"callbacks.{name} failed:", exc_info=True)
                raise CallbackError(
                    f"callbacks.{name} failed with {type(error).__name__}: {concealed(str(error))}. No step is lost. "
                    f"Correct it, or leave it out with callbacks.{name}=null, and the run goes on."
                ) from None
