"""Estimates the peak of allocated GPU memory on each pipeline rank."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from attnres_parallel.pipeline.orders import Compute, Pass, training_order, with_late_weight_passes
from attnres_parallel.pipeline.program import Action, Receive, Release, Send
from attnres_train.model.cost import Cost
from attnres_train.optim.config import MUON_BATCH_ELEMENTS
from attnres_train.optim.custom import custom_rule
from attnres_train.planning.activations import stage_footprint
from attnres_train.planning.setup import Setup

USABLE = 0.9  # of a GPU's memory; the rest goes to CUDA, NCCL and fragmentation
ERROR = 0.15  # of the estimate, against a real step's peak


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
    programs = setup.pipeline.training_programs(_enough_microbatches(setup))
    return [_rank_peak(setup, rank, program) for rank, program in enumerate(programs)]


def fits(memory: Memory, setup: Setup) -> bool:
    return memory.total <= USABLE * setup.cluster.gpu_bytes


def could_fit(setup: Setup) -> bool:
    """A quicker test, which stops at the first rank that fails and leaves out the messages under way."""
    layout, ranks = setup.layout, setup.config.parallel.pp
    recomputes = setup.config.train.recompute != "none"
    for rank in sorted(range(ranks), key=lambda rank: -setup.rank_cost(rank).parameters):
        order = training_order(layout.schedule, rank, ranks, layout.chunks, _enough_microbatches(setup), recomputes)
        if not fits(_rank_peak(setup, rank, with_late_weight_passes(order) if layout.defers_wgrads else order), setup):
            return False
    return True


def memory_of_all_stages(setup: Setup) -> Memory:
    """Adds up one rank of each stage, with one microbatch's activations. Only `optimizer` depends on the pipeline."""
    model = setup.config.model
    steady = _steady(setup, Cost.total(setup.stage_costs))
    if setup.config.train.recompute == "full":
        saved: float = model.layers * setup.tensor_bytes
    else:
        saved = sum(setup.footprints[model.kind(sublayer)].saved for sublayer in range(model.sublayers)) * setup.tokens
    return replace(steady, activations=saved)


def _enough_microbatches(setup: Setup) -> int:
    """Once the pipeline is full, more add nothing."""
    microbatches, ranks = setup.pipeline.microbatches, setup.config.parallel.pp
    return microbatches if microbatches < 4 * ranks else 3 * ranks + (microbatches % ranks > 0)


def _steady(setup: Setup, cost: Cost) -> Memory:
    held = sum(elements for elements, _ in setup.held(cost))
    return Memory(held * setup.element_bytes, held * 4, _optimizer_bytes(setup, cost))


def _rank_peak(setup: Setup, rank: int, program: Sequence[Action]) -> Memory:
    cost = setup.rank_cost(rank)
    steady = _steady(setup, cost)
    steady = replace(steady, optimizer=steady.optimizer + _hook_bytes(setup, rank))
    fresh_gradient = _largest_gradient(setup, cost) * setup.element_bytes
    moments = [
        replace(steady, activations=activations, blocks=blocks, scratch=scratch + fresh_gradient)
        for activations, blocks, scratch in _backward_passes(setup, rank, program)
    ]
    return max(*moments, replace(steady, scratch=_update_scratch(setup, cost)), key=lambda memory: memory.total)


def _backward_passes(setup: Setup, rank: int, program: Sequence[Action]) -> Iterator[tuple[float, float, float]]:
    """Bytes of activations, blocks and scratch in each. Nothing else in a program needs as much."""
    pipeline = setup.pipeline
    waiting: dict[tuple[int, int], float] = {}  # what weight gradients hold, by stage and microbatch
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
        elif isinstance(action, Compute):
            under_way.pop(action, None)
            stage = pipeline.plan.stages[action.stage]
            footprint = footprints[action.stage]
            passed = len(pipeline.scheme.carried(stage.sublayers.stop).blocks)
            if action.kind is Pass.FORWARD:
                activations = activations + footprint.saved
                blocks = blocks + passed - len(stage.cached)
            elif action.kind is Pass.WEIGHTS:
                activations -= waiting.pop(action[1:])
            else:
                # A split pass swaps saved tensors for deferred ones as it goes, so it peaks at one of its ends.
                waiting[action[1:]] = footprint.deferred * pipeline.waiting_share(stage)
                after = activations - footprint.saved + waiting[action[1:]]
                gradients = passed - len(stage.kept)  # those of kept blocks were here already
                yield (
                    max(activations, after) * setup.tokens,
                    (blocks + gradients) * setup.tensor_bytes,
                    footprint.scratch * setup.tokens + sum(under_way.values()) * setup.tensor_bytes,
                )
                # The stage's own blocks go, and the gradients of cached ones replace those of kept ones.
                activations = after
                blocks = blocks - (passed - len(stage.cached)) + len(stage.cached) - len(stage.kept)


def _owned(setup: Setup, cost: Cost) -> float:
    return sum(elements / replicas for elements, replicas in setup.held(cost))


def _optimizer_bytes(setup: Setup, cost: Cost) -> float:
    # Without replicas, float32 weights are their own master copy.
    is_copied = setup.element_bytes < 4
    master = sum(4 * elements / replicas for elements, replicas in setup.held(cost) if is_copied or replicas > 1)
    if setup.config.optim._target_:
        return master + 4 * _owned(setup, cost) * len(custom_rule(setup.config.optim).state_names)
    for_adamw = Cost(tables=cost.tables, small=cost.small) if setup.config.optim.name == "muon" else cost
    return master + 4 * _owned(setup, cost) + 4 * _owned(setup, for_adamw)


def _hook_bytes(setup: Setup, rank: int) -> int:
    model, plan = setup.config.model, setup.pipeline.plan
    by_kind = {spec.name: spec for spec in model.specs}
    specs = [by_kind[model.kind(sublayer)] for stage in plan.stages_on(rank) for sublayer in stage.sublayers]
    if plan.stages[-1].rank == rank:
        specs += model.last_layer * model.mtp_layers
    return sum(spec.hook_bytes() for spec in specs)


def _update_scratch(setup: Setup, cost: Cost) -> float:
    if setup.config.optim.name != "muon":
        return 0
    matrices = _owned(setup, Cost(replicated=cost.replicated, split=cost.split, routed=cost.routed))
    # Matrices of one shape are batched, and they are at most two thirds of all. The iteration needs four copies.
    return min(2 / 3 * matrices, MUON_BATCH_ELEMENTS) * 4.5 * setup.element_bytes


def _largest_gradient(setup: Setup, cost: Cost) -> float:
    """It counts only the gradients that are written out before they are added to their sums."""
    model, parallel = setup.config.model, setup.config.parallel
    sizes = [model.vocab_size * model.hidden / parallel.tp if cost.tables else 0]
    if not setup.accumulates_in_products:
        copies = {"routed": bool(cost.routed) * model.moe.experts / parallel.ep, "split": 1 / parallel.tp}
        sizes += [matrix.size * copies.get(matrix.sharding, 1) for matrix in setup.matrices]
    return max(sizes)
