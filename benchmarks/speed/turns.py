"""Trainers that stay alive in processes of their own and take turns, so that a drift of the cores' speed hits all."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from benchmarks.speed.trainers import Trainer

Start = Callable[[], AbstractContextManager[Trainer]]

_WARM_UP_STEPS = 2  # the first compiles, and the second is the first to find the optimizer's state


class StepTime(NamedTuple):
    """In seconds."""

    gradients: float
    update: float

    @property
    def step(self) -> float:
        return self.gradients + self.update


class Runner:
    """One trainer in its own process. Each patches torch or sets its compiler in its own way."""

    def __init__(self, start: Start, threads: int, seconds: float) -> None:
        """Returns once it has warmed up. `facts` has an `error` if it has not done so within `seconds`."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, start, threads))
        self._process.start()
        theirs.close()
        self.facts: dict[str, Any]
        try:
            self.facts = self._pipe.recv() if self._pipe.poll(seconds) else {"error": f"not ready in {seconds:.0f} s"}
        except EOFError:
            self.facts = {"error": "its process died"}
        if "error" in self.facts:
            self.close()

    def step(self) -> StepTime:
        self._pipe.send(None)
        return StepTime(*self._pipe.recv())

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def take_turns(runners: Mapping[str, Runner], rounds: int) -> dict[str, list[StepTime]]:
    """Every other round is in reverse, so that no arm always follows the same one."""
    times: dict[str, list[StepTime]] = {name: [] for name in runners}
    for number in range(rounds):
        for name in reversed(list(runners)) if number % 2 else runners:
            times[name].append(runners[name].step())
    return times


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> dict[str, float]:
    """The median and the spread of the ratios within each round."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    lower, median, upper = statistics.quantiles(ratios, method="inclusive")
    figures = {"median": median, "q1": lower, "q3": upper, "min": min(ratios), "max": max(ratios)}
    return {name: round(value, 3) for name, value in figures.items()}


def _serve(pipe: Connection, start: Start, threads: int) -> None:
    torch.set_num_threads(threads)
    try:
        with start() as trainer:
            for _ in range(_WARM_UP_STEPS):
                loss = trainer.compute_gradients()
                trainer.update()
            busiest = round(trainer.busiest_expert(), 2)
            pipe.send({"parameters": trainer.parameters, "loss": round(loss, 3), "busiest_expert": busiest})
            while True:
                pipe.recv()
                pipe.send(_time(trainer))
    except EOFError:  # the benchmark has ended
        pass
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"[:300]})


def _time(trainer: Trainer) -> StepTime:
    started = time.perf_counter()
    trainer.compute_gradients()
    between = time.perf_counter()
    trainer.update()
    return StepTime(between - started, time.perf_counter() - between)
