"""Simulates one training step: arithmetic at a constant rate, and bytes at the speed of their link.

Latency, kernel launches, uneven routing, work bound by memory and the optimizer's arithmetic are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.plan import Stage
from attnres_parallel.pipeline.program import Message
from attnres_parallel.pipeline.simulate import Timeline, simulate
from attnres_train.planning.setup import Setup


@dataclass(frozen=True)
class SimulatedStep:
    seconds: float
    bubble: float  # the share of the step in which ranks would idle even over free links
    exposed_communication: float  # the share that the links add
    timeline: Timeline


def simulate_step(setup: Setup) -> SimulatedStep:
    programs = setup.pipeline.training_programs(setup.pipeline.microbatches)
    free = simulate(programs, lambda compute: _arithmetic_seconds(setup, compute), lambda _: 0.0)
    timeline = simulate(programs, _pass_seconds(setup), lambda message: _message_seconds(setup, message))
    ranks = range(setup.config.parallel.pp)
    reduced = max(_reduction_end(setup, rank, timeline) for rank in ranks)
    seconds = reduced + max(_publication_seconds(setup, rank) for rank in ranks)
    return SimulatedStep(seconds, free.idle_fraction * free.end / seconds, 1 - free.end / seconds, timeline)


def least_step_seconds(setup: Setup) -> float:
    """A quick lower bound on `simulate_step`, with or without recomputation."""
    pipeline, seconds = setup.pipeline, _pass_seconds(setup)
    ends = []
    for rank, order in enumerate(pipeline.training_orders(1)):
        first_input = sum(seconds(Compute(Pass.FORWARD, stage, 0)) for stage in range(rank))
        # The last pass of all hides at most its own length of its stage's reduction.
        reduction = min(_replica_seconds(setup, stage, 4) for stage in pipeline.plan.stages_on(rank))
        exposed = max(0, reduction - max(map(seconds, order)))
        ends.append(first_input + pipeline.microbatches * sum(map(seconds, order)) + exposed)
    return max(ends) + max(_publication_seconds(setup, rank) for rank in range(len(ends)))


def _arithmetic_seconds(setup: Setup, compute: Compute) -> float:
    return setup.pipeline.flops_per_token(compute) * setup.tokens / setup.cluster.flops


def _pass_seconds(setup: Setup) -> Callable[[Compute], float]:
    """With the exchanges of tensor, context and expert parallelism, which overlap nothing."""

    @cache
    def seconds(kind: Pass, stage: int) -> float:
        one_way, regather = _exchange_seconds(setup, setup.pipeline.plan.stages[stage])
        exchanges = regather if kind is Pass.WEIGHTS else one_way
        if kind is Pass.BACKWARD:
            exchanges += regather * (setup.layout.schedule != "zbv") + one_way * (
                setup.config.train.recompute == "full"
            )
        return _arithmetic_seconds(setup, Compute(kind, stage, 0)) + exchanges

    return lambda compute: seconds(compute.kind, compute.stage)


def _exchange_seconds(setup: Setup, stage: Stage) -> tuple[float, float]:
    """In a forward pass or its mirror image, and in gathering inputs again for the weight gradients."""
    model, parallel, link = setup.config.model, setup.config.parallel, setup.cluster.link
    kinds = [model.kind(sublayer) for sublayer in stage.sublayers]
    is_last = stage is setup.pipeline.plan.stages[-1]
    gather = (parallel.tp - 1) * setup.tensor_bytes / link(parallel.tp)
    heads = 2 * (model.heads + model.kv_heads) * model.head_dim / model.hidden * setup.tensor_bytes
    context = heads * (1 - 1 / parallel.cp) / link(parallel.tp * parallel.cp)
    experts = 2 * model.moe.top_k * setup.tensor_bytes * (1 - 1 / parallel.ep) / link(parallel.ep)
    split = len(kinds) - kinds.count("moe")
    tensor = (2 * split + (stage.index == 0) + is_last) * gather
    return tensor + kinds.count("attention") * context + kinds.count("moe") * experts, (split + is_last) * gather


def _message_seconds(setup: Setup, message: Message) -> float:
    cluster, stride = setup.cluster, setup.layout.stage_ranks
    low, high = sorted((message.sender, message.receiver))
    is_local = low * stride // cluster.node_gpus == ((high + 1) * stride - 1) // cluster.node_gpus
    return message.tensors * setup.tensor_bytes / (cluster.node_link if is_local else cluster.network_link)


def _replica_seconds(setup: Setup, stage: Stage, element_bytes: int) -> float:
    """To pass a stage's parameters once along the ranks that hold the same ones."""
    cluster, ranks, seconds = setup.cluster, setup.layout.stage_ranks, 0.0
    for elements, replicas in setup.held(setup.stage_costs[stage.index]):
        if replicas > 1:
            # Replicas in one node can share the network ports of them all.
            ports = max(1, cluster.node_gpus * replicas // ranks)
            seconds += elements * element_bytes / min(cluster.node_link, ports * cluster.link(ranks))
    return seconds


def _reduction_end(setup: Setup, rank: int, timeline: Timeline) -> float:
    """A stage's gradients leave during its last pass."""
    last_passes = {compute.stage: span for compute, span in timeline.passes[rank].items()}
    end = 0.0
    for stage, span in sorted(last_passes.items(), key=lambda item: item[1]):
        end = max(max(end, span.start) + _replica_seconds(setup, setup.pipeline.plan.stages[stage], 4), span.end)
    return end


def _publication_seconds(setup: Setup, rank: int) -> float:
    return sum(_replica_seconds(setup, stage, setup.element_bytes) for stage in setup.pipeline.plan.stages_on(rank))
