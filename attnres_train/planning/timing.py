"""Simulates one training step: arithmetic at a constant rate, and bytes at the speed of memory or of their link.

Of the work that memory bounds, only the residual path counts apart. Latency, kernel launches, uneven routing and
the optimizer's arithmetic are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.plan import Stage
from attnres_parallel.pipeline.program import Action, Message
from attnres_parallel.pipeline.simulate import Timeline, simulate
from attnres_train.planning.setup import Setup
from attnres_train.planning.traffic import residual_traffic
from attnres_train.residual.config import ResidualConfig


@dataclass(frozen=True)
class SimulatedStep:
    seconds: float
    bubble: float  # the share of the step in which ranks would idle even over free links
    exposed_communication: float  # the share that the links add
    timeline: Timeline


def simulate_step(setup: Setup) -> SimulatedStep:
    programs = setup.pipeline.training_programs(setup.pipeline.microbatches)
    free = simulate(programs, _pass_seconds(setup, with_links=False), lambda _: 0.0)
    seconds, timeline = _over_the_links(setup, programs)
    return SimulatedStep(seconds, free.idle_fraction * free.end / seconds, 1 - free.end / seconds, timeline)


def step_seconds(setup: Setup) -> float:
    return _over_the_links(setup, setup.pipeline.training_programs(setup.pipeline.microbatches))[0]


def residual_overhead(setup: Setup, seconds: float) -> dict[str, float] | None:
    """What AttnRes adds to the step of its PreNorm twin with the same layout and cuts. `seconds` is its own step."""
    config = setup.config
    if not setup.pipeline.scheme.is_two_phase:
        return None
    same_cuts = replace(config.parallel, cuts=tuple(setup.pipeline.plan.cuts))
    twin = step_seconds(Setup(replace(config, residual=ResidualConfig("prenorm"), parallel=same_cuts), setup.cluster))
    flipped = replace(config, parallel=replace(config.parallel, block_cache=not config.parallel.block_cache))
    other = step_seconds(Setup(flipped, setup.cluster))
    cached, uncached = (seconds, other) if config.parallel.block_cache else (other, seconds)
    return {"cached": cached / twin - 1, "uncached": uncached / twin - 1}


def least_step_seconds(setup: Setup) -> float:
    """A quick lower bound on `simulate_step`, and on the same layout with more recomputation."""
    pipeline, seconds = setup.pipeline, _pass_seconds(setup)
    stages, microbatches, ends = pipeline.plan.stages, pipeline.microbatches, []

    def journey(kind: Pass, count: int) -> float:
        """Of one microbatch, between the first stage and stage `count`."""
        return sum(seconds(Compute(kind, hop, 0)) + hop_seconds[hop] for hop in range(count))

    hops = zip(pairwise(stages), pipeline.plan.forward_tensors, strict=True)
    hop_seconds = [
        _message_seconds(setup, Message(Compute(Pass.FORWARD, b.index, 0), a.rank, b.rank, n)) for (a, b), n in hops
    ]
    for rank, order in enumerate(pipeline.training_orders(1)):
        # A stage's last pass hides at most its own length of the stage's reduction.
        reduction = min(_replica_seconds(setup, stage, 4) for stage in pipeline.plan.stages_on(rank))
        tail, first = max(0, reduction - max(map(seconds, order))), Compute(Pass.BACKWARD, 0, 0)
        if not setup.layout.splits_backward and rank:  # the last gradient has still to reach the first stage
            tail = max(
                tail, journey(Pass.BACKWARD, rank) + max(0, _replica_seconds(setup, stages[0], 4) - seconds(first))
            )
        ends.append(journey(Pass.FORWARD, rank) + microbatches * sum(map(seconds, order)) + tail)
    return max(ends) + max(_publication_seconds(setup, rank) for rank in range(len(ends)))


def _over_the_links(setup: Setup, programs: list[list[Action]]) -> tuple[float, Timeline]:
    timeline = simulate(programs, _pass_seconds(setup), lambda message: _message_seconds(setup, message))
    ranks = range(setup.config.parallel.pp)
    reduced = max(_reduction_end(setup, rank, timeline) for rank in ranks)
    return reduced + max(_publication_seconds(setup, rank) for rank in ranks), timeline


def _pass_seconds(setup: Setup, with_links: bool = True) -> Callable[[Compute], float]:
    """The exchanges of tensor, context and expert parallelism overlap nothing."""
    pipeline, cluster, repeats = setup.pipeline, setup.cluster, setup.config.train.recompute == "full"

    @cache
    def seconds(kind: Pass, index: int) -> float:
        stage = pipeline.plan.stages[index]
        one_way, regather = _exchange_seconds(setup, stage) if with_links else (0.0, 0.0)
        traffic = residual_traffic(pipeline.scheme, stage.sublayers, stage is pipeline.plan.stages[-1], repeats)
        forward, backward = (one_way + tensors * setup.tensor_bytes / cluster.memory_speed for tensors in traffic)
        beside_arithmetic = {
            Pass.FORWARD: forward,
            Pass.BACKWARD: backward + forward * repeats + regather * (not setup.layout.splits_backward),
            Pass.WEIGHTS: regather,
        }
        return (
            pipeline.flops_per_token(Compute(kind, index, 0)) * setup.tokens / cluster.flops + beside_arithmetic[kind]
        )

    return lambda compute: seconds(compute.kind, compute.stage)


def _exchange_seconds(setup: Setup, stage: Stage) -> tuple[float, float]:
    """In a forward pass or its mirror image, and in gathering inputs again for the weight gradients."""
    model, parallel, link = setup.config.model, setup.config.parallel, setup.cluster.link
    kinds = [model.kind(sublayer) for sublayer in stage.sublayers]
    is_last = stage is setup.pipeline.plan.stages[-1]
    gather = (parallel.tp - 1) * setup.tensor_bytes / link(parallel.tp)
    widths = {  # of what context parallelism exchanges for a head, there and back
        "gqa": 2 * model.head_dim * (1 + model.key_heads / model.heads),
        "mla": 4 * model.head_dim + 2 * model.mla.shared_key_dim,
        "kda": 5 * model.head_dim,
    }
    heads = sum(widths.get(kind, 0) for kind in kinds) * model.heads / model.hidden * setup.tensor_bytes
    context = heads * (1 - 1 / parallel.cp) / link(parallel.tp * parallel.cp)
    experts = 2 * model.moe.top_k * setup.tensor_bytes * (1 - 1 / parallel.ep) / link(parallel.ep)
    split = len(kinds) - kinds.count("moe")
    tensor = (2 * split + (stage.index == 0) + is_last) * gather
    return tensor + context + kinds.count("moe") * experts, (split + is_last) * gather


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
