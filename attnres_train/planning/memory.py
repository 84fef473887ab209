"""Estimates the peak of allocated GPU memory on each pipeline rank."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.program import Action, Receive, Release, Send
from attnres_train.model.cost import Cost
from attnres_train.optim.config import MUON_BATCH_ELEMENTS
from attnres_train.planning.activations import stage_footprint
from attnres_train.planning.setup import Setup

USABLE = 0.9  # of a GPU's memory; the rest goes to CUDA, NCCL and fragmentation


@dataclass(frozen=True)
class Memory:
    """Bytes, at the moment of the peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    blocks: float = 0  # with their gradients
    scratch: float = 0  # within one pass or the update, and messages under way

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


def peak_memory(setup: Setup) -> list[Memory]:
    # Once the pipeline is full, more microbatches add nothing.
    microbatches, ranks = setup.pipeline.microbatches, setup.config.parallel.pp
    enough = microbatches if microbatches < 4 * ranks else 3 * ranks + (microbatches % ranks > 0)
    return [_rank_peak(setup, rank, own) for rank, own in enumerate(setup.pipeline.training_programs(enough))]


def fits(memory: Memory, setup: Setup) -> bool:
    return memory.total <= USABLE * setup.cluster.gpu_bytes


def _rank_peak(setup: Setup, rank: int, program: Sequence[Action]) -> Memory:
    cost = setup.rank_cost(rank)
    held = sum(elements for elements, _ in setup.held(cost))
    steady = Memory(held * setup.element_bytes, held * 4, _optimizer_bytes(setup, cost))
    fresh_gradient = _largest_gradient(setup, cost) * setup.element_bytes
    moments = [
        replace(steady, activations=activations, blocks=blocks, scratch=scratch + fresh_gradient)
        for activations, blocks, scratch in _backward_passes(setup, rank, program)
    ]
    return max(*moments, replace(steady, scratch=_update_scratch(setup, cost)), key=lambda memory: memory.total)


def _backward_passes(setup: Setup, rank: int, program: Sequence[Action]) -> Iterator[tuple[float, float, float]]:
    """Bytes of activations, blocks and scratch in each. Nothing else in a program needs as much."""
    pipeline, is_split = setup.pipeline, setup.layout.splits_backward
    footprints = {stage.index: stage_footprint(setup, stage) for stage in pipeline.plan.stages_on(rank)}
    activations, blocks = 0.0, 0
    under_way: dict[Compute, int] = {}
    for action in program:
        if isinstance(action, Release):
            under_way.pop(action.message.consumer)
        elif isinstance(action, Send) and action.message.consumer.kind is Pass.FORWARD:
            under_way[action.message.consumer] = pipeline.plan.stages[action.message.consumer.stage].live
        elif isinstance(action, Send | Receive):
            under_way[action.message.consumer] = action.message.tensors
        else:
            under_way.pop(action, None)
            stage, footprint = pipeline.plan.stages[action.stage], footprints[action.stage]
            passed = len(pipeline.scheme.carried(stage.sublayers.stop).blocks)
            if action.kind is Pass.FORWARD:
                activations, blocks = activations + footprint.saved, blocks + passed - len(stage.cached)
            elif action.kind is Pass.WEIGHTS:
                activations -= footprint.deferred
            else:
                # A split pass swaps saved tensors for deferred ones as it goes, so it peaks at one of its ends.
                after = activations - footprint.saved + footprint.deferred * is_split
                gradients = passed - len(stage.kept)  # those of kept blocks were here already
                yield (
                    max(activations, after) * setup.tokens,
                    (blocks + gradients) * setup.tensor_bytes,
                    footprint.scratch * setup.tokens + sum(under_way.values()) * setup.tensor_bytes,
                )
                # The stage's own blocks go, and the gradients of cached ones replace those of kept ones.
                activations, blocks = after, blocks - (passed - len(stage.cached)) + len(stage.cached) - len(stage.kept)


def _owned(setup: Setup, cost: Cost) -> float:
    return sum(elements / replicas for elements, replicas in setup.held(cost))


def _optimizer_bytes(setup: Setup, cost: Cost) -> float:
    master = 4 if setup.element_bytes < 4 else 0  # float32 weights are their own master copy
    for_adamw = Cost(tables=cost.tables, small=cost.small) if setup.config.optim.name == "muon" else cost
    return (master + 4) * _owned(setup, cost) + 4 * _owned(setup, for_adamw)


def _update_scratch(setup: Setup, cost: Cost) -> float:
    if setup.config.optim.name != "muon":
        return 0
    matrices = _owned(setup, Cost(replicated=cost.replicated, split=cost.split, routed=cost.routed))
    # Matrices of one shape are batched, and they are at most two thirds of all. The iteration needs four copies.
    return min(2 / 3 * matrices, MUON_BATCH_ELEMENTS) * 4.5 * setup.element_bytes


def _largest_gradient(setup: Setup, cost: Cost) -> float:
    """Of those that are written out before they are added to their sums."""
    model, parallel = setup.config.model, setup.config.parallel
    table = model.vocab_size / parallel.tp if cost.tables else 0
    if setup.accumulates_in_products:
        return table * model.hidden
    rows = [
        (model.heads + 2 * (model.heads if "kda" in model.kinds else model.key_heads)) * model.head_dim / parallel.tp,
        table,
        2 * model.moe.experts * model.moe.expert_hidden / parallel.ep
        if cost.routed
        else 2 * model.mlp_hidden / parallel.tp,
    ]
    return max(rows) * model.hidden
