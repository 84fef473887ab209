"""Runs a step of decoding as one CUDA graph. Launching its kernels from Python takes longer than they do."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Replay:
    """For a function whose inputs and state keep their addresses. A CPU simply calls it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_warm = device, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        """`function` is the same every time. The next call may overwrite the result."""
        if self._device.type != "cuda":
            return function()
        stream = _capturing_stream(self._device)
        if not self._is_warm:
            # Compiling kernels and opening connections cannot be captured. The first step does both, and counts.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                result = function()
            torch.cuda.current_stream().wait_stream(stream)
            self._is_warm = True
            return result
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls its events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._captured = graph, function()
        graph, result = self._captured
        graph.replay()
        return result


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
