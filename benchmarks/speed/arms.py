"""Runs each arm of a comparison in a process of its own, so that a peer that hangs or fails costs only its figure."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

Result = dict[str, Any]  # figures, or "error" and why there are none
Measure = Callable[..., Result]  # (the device, ...)

_context = multiprocessing.get_context("spawn")  # merely importing the model wakes CUDA, which no fork survives


class Arms:
    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self._deadline = device, time.monotonic() + seconds
        self.is_rehearsal = device.type == "cpu"
        self.one_of_ours_failed = False

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def ours(self, measure: Measure, *arguments: Any) -> Result:
        (result,) = self.error_guard([(measure, arguments)], share=1)
        self.one_of_ours_failed |= "error" in result
        return result

    def peer(self, measure: Measure, *arguments: Any, share: float) -> Result:
        return self.error_guard([(measure, arguments)], share)[0]

    def error_guard(self, calls: Sequence[tuple[Measure, tuple[Any, ...]]], share: float) -> list[Result]:
        """Within this share of the time that is left. Several at once spoil the timing, but warm the caches."""
        seconds = share * self.seconds_left
        deadline, pipes = time.monotonic() + seconds, [_context.Pipe(duplex=False) for _ in calls]
        processes = [
            _context.Process(target=_reply, args=(writer, measure, self.device, *arguments))
            for (_, writer), (measure, arguments) in zip(pipes, calls, strict=True)
        ]
        for process, (_, writer) in zip(processes, pipes, strict=True):
            process.start()
            writer.close()
        results = []
        for process, (reader, _) in zip(processes, pipes, strict=True):
            try:
                is_done = reader.poll(max(0, deadline - time.monotonic()))
                results.append(reader.recv() if is_done else {"error": f"no result within {max(0, seconds):.0f} s"})
            except EOFError:
                results.append({"error": "its process died"})
            process.kill()
            process.join()
        return results


def _reply(pipe: Connection, measure: Measure, *arguments: Any) -> None:
    try:
        pipe.send(measure(*arguments))
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"[:300]})
