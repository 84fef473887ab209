"""Times a step, and says from a profile where the time went."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_LISTED_KERNELS = 25


def measure(step: Callable[[], object], device: torch.device, repeats: int) -> dict[str, Any]:
    """The first calls compile and capture, and are not counted. On a CPU, operators stand in for kernels."""
    on_gpu = device.type == "cuda"
    first = _seconds(step, device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # before the capture, since a replay allocates nothing
        for _ in range(2):
            _seconds(step, device)
    times = [_seconds(step, device) for _ in range(repeats)]
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None

    # Without the host's events, whose recording would slow the launches.
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as trace:
        _seconds(step, device)
    kernels = [
        event
        for event in trace.events()
        if event.device_type.name == device.type.upper() and not event.is_user_annotation
    ]
    by_name: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        by_name[kernel.name[:80]] += kernel.time_range.elapsed_us() / 1e3
    busy_ms = covered((kernel.time_range.start, kernel.time_range.end) for kernel in kernels) / 1e3
    step_ms = 1e3 * statistics.median(times)
    longest = sorted(by_name.items(), key=lambda item: -item[1])[:_LISTED_KERNELS]
    return {
        "step_ms": round(step_ms, 3),
        "spread_ms": round(1e3 * (max(times) - min(times)), 3),
        "busy_ms": round(busy_ms, 3),
        "idle": round(1 - busy_ms / step_ms, 4),
        "launches": len(kernels),
        "peak_gib": peak and round(peak, 2),
        "first_step_seconds": round(first, 1),
        "profile_ms": {name: round(ms, 2) for name, ms in longest},
    }


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union: kernels on several streams overlap."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started
