"""Measures the machines, in a job's workers. All ranks work at once, as they do in training."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from attnres_parallel.ops.linear import Gemm
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.groups import Groups, make_groups
from attnres_parallel.runtime.layout import Layout, ParallelConfig
from attnres_parallel.runtime.world import node_ranks
from attnres_train.data.batch import blank_batch
from attnres_train.kernels.attention import attend
from attnres_train.model.architecture import Recompute
from attnres_train.monitor.hardware import peak_tflops
from attnres_train.planning.measured import GemmSpeeds, Measured
from attnres_train.planning.stage_keys import with_flat_keys
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job
from attnres_train.training.links import ring_speed
from attnres_train.tuning.worker import Pulse


class _Sizes(NamedTuple):
    """What is measured on a kind of device."""

    rows: tuple[int, ...]
    widths: tuple[int, ...]
    expert_rows: tuple[int, ...]
    expert_widths: tuple[int, ...]
    experts: int
    positions: int  # of attention, at most
    copied_bytes: int  # well beyond the caches
    link_elements: int


_SIZES = {
    "cpu": _Sizes((16, 128, 1024), (32, 128, 512, 1024), (8, 64, 512), (32, 128, 512), 4, 1024, 2**26, 2**20),
    "cuda": _Sizes(
        (256, 1024, 4096, 16384),
        (128, 512, 2048, 8192),
        (32, 128, 512, 2048),
        (256, 1024, 4096),
        16,
        8192,
        2**30,
        2**24,
    ),
}
_SECONDS = 0.01  # of one timing; there are three of each


def measure(job: Job, pulse: Pulse, config: Config, smallest: Config) -> tuple[Measured, Any] | None:
    """On the first rank: the speeds, and the `smallest` model's steps as `fixed_costs` takes them."""
    device = job.device
    dtype = getattr(torch, config.train.dtype_on(device.type))
    sizes = _SIZES[device.type]
    world = job.control.group.size()
    node_gpus = job.control.largest(node_ranks()) or world
    groups = job.groups_for(Layout(ParallelConfig(), world), config.run)

    def timed(function: Callable[[], object]) -> float:
        """The median rank's seconds."""
        job.control.largest(0)
        everyone = job.control.gather_on_first_rank(_seconds(function, device))
        return job.control.from_rank(0, statistics.median(everyone or [0]))

    def gemm_speeds(rows: tuple[int, ...], widths: tuple[int, ...], experts: int) -> GemmSpeeds:
        def speed(count: int, width: int) -> float:
            return 6 * max(1, experts) * count * width**2 / timed(_gemms(count, width, experts, dtype, device))

        return GemmSpeeds(rows, widths, tuple(tuple(speed(count, width) for width in widths) for count in rows))

    dense = gemm_speeds(sizes.rows, sizes.widths, 0)
    grouped = gemm_speeds(sizes.expert_rows, sizes.expert_widths, sizes.experts)
    attention, attention_flops = _attention(config, min(config.train.seq_len, sizes.positions), dtype, device)
    source, target = torch.zeros(2, sizes.copied_bytes // 4, device=device)
    figures: dict[str, Any] = {
        "attention_flops": attention_flops / timed(attention),
        "memory_speed": 2 * sizes.copied_bytes / timed(partial(torch.add, source, 1, out=target)),
        **_links(groups, node_gpus, sizes.link_elements),
    }
    alone = make_groups(Layout(ParallelConfig(), 1), device)
    with pulse.compiling():
        steps = {
            recompute: _smallest_step(with_flat_keys(smallest, {"train.recompute": recompute}), alone)
            for recompute in get_args(Recompute)
        }
    if job.control.rank:
        return None
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.get_device_properties(device).total_memory
    else:
        name = f"{platform.machine()} CPU rank of {torch.get_num_threads()} thread(s)"
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // node_gpus
    measured = Measured(
        device="cuda" if device.type == "cuda" else "cpu",
        name=name,
        dtype="float32" if dtype == torch.float32 else "bfloat16",
        world=world,
        node_gpus=node_gpus,
        memory_bytes=memory,
        peak_flops=1e12 * (peak_tflops(device) or 0) or max(map(max, dense.flops)),
        dense_gemms=dense,
        grouped_gemms=grouped,
        **figures,
    )
    return measured, steps


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    def repeated(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / calls

    repeated(1)  # the first call loads kernels and touches memory
    once = repeated(1)
    calls = math.ceil(_SECONDS / once)
    return statistics.median([once if calls == 1 else repeated(calls), repeated(calls), repeated(calls)])


def _gemms(rows: int, width: int, experts: int, dtype: torch.dtype, device: torch.device) -> Callable[[], None]:
    """The three GEMMs of a dense weight, or of so many experts with these rows each."""
    gemm = Gemm()
    inputs, gradient = torch.randn(2, rows * max(1, experts), width, dtype=dtype, device=device)
    weight = torch.randn((experts, width, width) if experts else (width, width), dtype=dtype, device=device)
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=device) * rows if experts else None

    def run() -> None:
        gemm.forward(inputs, weight, ends)
        gemm.input_gradient(gradient, weight, ends)
        gemm.weight_gradient(gradient, inputs, ends)

    return run


def _attention(
    config: Config, positions: int, dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], object], float]:
    """Causal attention, forward and backward, with its FLOPs."""
    heads, width = config.model.heads, config.model.head_dim
    sequences = max(1, _SIZES[device.type].positions // positions)
    q, k, v = (
        torch.randn(positions, sequences, heads, width, dtype=dtype, device=device, requires_grad=True)
        for _ in range(3)
    )
    flops = 6 * sequences * heads * positions**2 * width
    return lambda: torch.autograd.grad(attend(q, k, v, None), (q, k, v), q.detach()), flops


def _links(groups: Groups, node_gpus: int, elements: int) -> dict[str, float]:
    control, world = groups.control, groups.world.size()

    def median_speed(stride: int, ring: int) -> float:
        return statistics.median(control.gather_on_first_rank(ring_speed(groups, stride, ring, elements)) or [0])

    links = {}
    if node_gpus > 1 and world % node_gpus == 0:
        links["node_link"] = median_speed(1, node_gpus)
    if world > node_gpus:
        links["network_link"] = median_speed(node_gpus, world)
    if world > 1:
        seconds = []
        for _ in range(21):
            started = time.perf_counter()
            all_reduce(torch.zeros(1, device=groups.device), groups.world).item()
            seconds.append(time.perf_counter() - started)
        links["latency"] = statistics.median(seconds) / math.ceil(math.log2(world))
    return links


def _smallest_step(config: Config, alone: Groups) -> tuple[float, float]:
    engine = Engine(config, config.layout(1), alone)
    engine.initialise()
    batch = blank_batch(config.train.global_batch, config.train.seq_len, config.model.vocab_size)
    passes = _seconds(partial(engine.compute_gradients, batch), alone.device)
    return passes, _seconds(partial(engine.update, 0.0, 1.0, 0), alone.device)
