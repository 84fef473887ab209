"""Runs megatron-core's own schedules with messages that differ in size from hop to hop."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import wraps
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from megatron.core import __version__
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from packaging.version import Version

from attnres_parallel.pipeline.plan import Carried, Plan, make_plan
from attnres_train.megatron.chunk import BlockCache, ModelChunk, Route


def get_forward_backward_func(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
    """megatron-core's function of this name, for models that `add_attnres` has converted."""
    schedule = schedules.get_forward_backward_func(*arguments, **keywords)

    @wraps(schedule)
    def run(*, model: Any, **given: Any) -> Any:
        models = model if isinstance(model, list) else [model]
        chunks = tuple(map(_chunk_of, models))
        if schedule is schedules.forward_backward_no_pipelining:
            return schedule(model=model, **given)
        config = get_model_config(models[0])
        groups = given.get("pg_collection") or ProcessGroupCollection.use_mpu_process_groups()
        _require_sound_sends(config, groups.pp.size(), len(chunks))
        plan = chunks[0].plan = chunks[0].plan or _agree_on_plan(chunks, groups.pp)
        caches: list[BlockCache] = [deque() for _ in range(len(chunks) + 1)]
        for number, (chunk, stage) in enumerate(zip(chunks, plan.stages_on(groups.pp.rank()), strict=True)):
            sent = () if stage is plan.stages[-1] else plan.stages[stage.index + 1].received
            chunk.route = Route(stage, sent, caches[number], caches[number + 1])
        communicator = PlannedP2P(groups.pp, config, plan, given["num_microbatches"])
        try:
            return schedule(model=model, **given | {"p2p_communicator": communicator, "pg_collection": groups})
        finally:
            for chunk in chunks:
                chunk.route = None

    return run


class PlannedP2P(P2PCommunicator):  # type: ignore[misc]
    """Takes the size of each message from the plan. Messages arrive in the order of the schedule's passes."""

    def __init__(self, pp_group: Any, config: Any, plan: Plan, microbatches: int) -> None:
        self._lengths_vary = config.variable_seq_lengths
        config = copy(config)
        config.variable_seq_lengths = True  # makes `_communicate` ask `_communicate_shapes`
        super().__init__(pp_group, config)
        local_stages = [stage.index for stage in plan.stages_on(pp_group.rank())]
        group = config.microbatch_group_size_per_vp_stage if len(local_stages) > 1 else microbatches
        order = [chunk for _, chunk in schedules.get_schedule_table(microbatches, len(local_stages), group)]
        sizes = plan.forward_tensors
        self._forward: Iterator[int] = (sizes[local_stages[chunk] - 1] for chunk in order if local_stages[chunk] > 0)
        self._backward: Iterator[int] = (
            sizes[local_stages[~chunk]] for chunk in order if local_stages[~chunk] < len(sizes)
        )

    def _communicate(self, *, tensor_shape: Any, **given: Any) -> Any:
        self._source_shape = tensor_shape
        return super()._communicate(tensor_shape=tensor_shape, **given)

    def _communicate_shapes(self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> Any:
        if self._lengths_vary:
            return super()._communicate_shapes(send_next, send_prev, recv_prev, recv_next)
        return [
            (next(sizes) * self._source_shape[0], *self._source_shape[1:]) if receives else None
            for sizes, receives in [(self._forward, recv_prev), (self._backward, recv_next)]
        ]


def _chunk_of(model: Any) -> ModelChunk:
    chunk = getattr(get_attr_wrapped_model(model, "decoder"), "attnres", None)
    if chunk is None:
        raise ValueError("A model chunk has no AttnRes. Call attnres_train.megatron.add_attnres on each.")
    if "FullyShardedDataParallel" in type(model).__name__:
        raise ValueError("AttnRes does not work with megatron-core's FSDP. Use its DDP and distributed optimizer.")
    return chunk


def _require_sound_sends(config: Any, ranks: int, chunks: int) -> None:
    is_old = Version(__version__).release < (0, 21)
    if is_old and ranks == 2 and chunks > 1 and (config.batch_p2p_comm or config.variable_seq_lengths):
        raise ValueError(
            "With two interleaved ranks, megatron-core before 0.21 swaps batched messages, which gives wrong "
            "gradients. Set batch_p2p_comm=False and variable_seq_lengths=False."
        )


def _agree_on_plan(chunks: tuple[ModelChunk, ...], group: Any) -> Plan:
    """From the layers that the ranks really hold, whichever options have placed them."""
    depth = chunks[0].depth
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, [(chunk.depth, len(chunk.reads)) for chunk in chunks], group)
    stages = [stage for same_chunk in zip(*everyone, strict=True) for stage in same_chunk]
    if any(replace(other, like_sum=depth.like_sum) != depth for other, _ in stages):  # a checkpoint sets that
        raise ValueError("The model chunks were given different arguments of add_attnres. Give all the same.")

    def carried(read: int) -> Carried:
        live = int(depth.is_inside_block(read))
        return Carried(tuple(range(depth.sources(read) - live)), live)

    cuts = list(accumulate(reads for _, reads in stages[:-1]))
    plan = make_plan(list(range(group.size())) * len(chunks), cuts, depth.sublayers, carried)
    if 0 in plan.forward_tensors:
        raise ValueError("A pipeline stage has no layers, and nothing new to pass on. Give it a layer.")
    return plan
