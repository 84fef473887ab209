"""Plans, orders and programs, without processes."""

import random
from collections import Counter
from itertools import accumulate, combinations, pairwise
from types import SimpleNamespace

import pytest

from attnres_parallel.pipeline.check import check_programs
from attnres_parallel.pipeline.cuts import SLACK, balanced_cuts, default_cuts
from attnres_parallel.pipeline.orders import Compute, Pass, evaluation_order, training_order, with_late_weight_passes
from attnres_parallel.pipeline.plan import Carried, make_plan
from attnres_parallel.pipeline.program import (
    Gather,
    Receive,
    Reduce,
    Release,
    ScheduleError,
    Send,
    make_programs,
    with_replica_exchanges,
)
from attnres_parallel.runtime.layout import placement
from attnres_train.loading import load_config
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.schemes.block import BlockAttnRes
from attnres_train.training.pipeline import Pipeline
from turns import slow


def plan_for(overrides):
    config = load_config(f"model.layers=32 residual.block_size=8 {overrides}".split())
    return Pipeline(config, config.layout(config.parallel.pp)).plan


@pytest.mark.parametrize(
    ("layout", "prenorm", "uncached", "minimum"),
    [
        ("parallel.pp=4 parallel.vpp=2", 7, 35, 21),
        ("parallel.pp=4 parallel.schedule=zbv", 6, 30, 21),
        *slow(("parallel.pp=4 parallel.vpp=4", 15, 79, 31), ("parallel.pp=8 parallel.vpp=4", 31, 167, 77)),
    ],
)
def test_tensors_sent_for_eight_blocks_with_even_cuts(layout, prenorm, uncached, minimum):
    stages = len(plan_for(layout).stages)
    layout += f" parallel.cuts=[{','.join(str(64 // stages * i) for i in range(1, stages))}]"
    assert sum(plan_for(layout).forward_tensors) == minimum
    assert sum(plan_for(layout).uncached_tensors) == uncached
    assert sum(plan_for(f"{layout} parallel.block_cache=false").forward_tensors) == uncached
    assert sum(plan_for(f"{layout} residual=prenorm").forward_tensors) == prenorm


def test_default_cuts_of_eight_blocks_fall_on_their_ends():
    assert plan_for("parallel.pp=4 parallel.vpp=2").forward_tensors == [2, 3, 4, 3, 3, 3, 3]
    assert plan_for("parallel.pp=4 parallel.schedule=zbv").forward_tensors == [2, 3, 4, 0, 2, 4, 6]


def test_a_large_vocabulary_shortens_the_last_stage():
    cuts = plan_for("parallel.pp=4 model.vocab_size=8192").cuts
    assert 64 - cuts[-1] < cuts[0] - 8
    assert plan_for("parallel.pp=4 model.vocab_size=163840").cuts[-1] == 64


@pytest.mark.parametrize("vocabulary", [8192, 16384])
def test_under_zbv_the_rank_with_the_head_gives_up_other_work(vocabulary):
    config = load_config(f"model.layers=32 model.vocab_size={vocabulary} parallel.pp=4 parallel.schedule=zbv".split())
    pipeline = Pipeline(config, config.layout(4))
    flops = [cost.flops for cost in pipeline.costs]
    stages = [sum(flops[part]) for part in pipeline.parts]
    busiest = max(stages[rank] + stages[7 - rank] for rank in range(4))
    assert busiest <= 1.1 * max(sum(flops) / 4, sum(flops[:2]) + flops[-1])


def test_cuts_against_every_partition():
    generator = random.Random(0)
    for _ in range(200):
        sublayers, size = generator.randint(2, 10), generator.randint(1, 4)
        costs, stages = [generator.uniform(1, 3) for _ in range(sublayers + 2)], generator.randint(1, sublayers)
        slowest = {
            cuts: max(sum(costs[a:b]) for a, b in pairwise([0, *(cut + 1 for cut in cuts), len(costs)]))
            for cuts in combinations(range(1, sublayers + 1), stages - 1)
        }
        inside = {cuts: sum(cut % size > 0 for cut in cuts) for cuts in slowest}
        allowed = [cuts for cuts, cost in slowest.items() if cost <= (1 + SLACK) * min(slowest.values())]
        chosen = balanced_cuts(tuple(costs), stages, tuple(int(cut % size > 0) for cut in range(sublayers + 1)))
        assert chosen in allowed
        assert inside[chosen] == min(inside[cuts] for cuts in allowed)


def random_case(generator):
    schedule = generator.choice(["1f1b", "interleaved", "zbv"])
    ranks = generator.randint(1, 32) if generator.random() < 0.04 else generator.randint(1, 6)
    chunks = {"1f1b": 1, "interleaved": generator.randint(1, 4), "zbv": 2}[schedule]
    sublayers = ranks * chunks + generator.randint(0, 40)
    cuts = sorted(generator.sample(range(sublayers + 1), ranks * chunks - 1))
    # With a window, blocks also leave the state.
    residual = ResidualConfig(block_size=generator.randint(1, 12), window=generator.choice([None, None, None, 2]))
    carried = BlockAttnRes(residual, SimpleNamespace(sublayers=sublayers, hidden=8, norm_eps=1)).carried
    plan = make_plan(placement(schedule, ranks, chunks), cuts, sublayers, carried)
    microbatches = generator.randint(1, 3 * ranks + 1)
    recomputes = generator.random() < 0.3
    orders = [training_order(schedule, rank, ranks, chunks, microbatches, recomputes) for rank in range(ranks)]
    if generator.random() < 0.5:
        orders = list(map(with_late_weight_passes, orders))
    return plan, carried, microbatches, orders


def assert_blocks_arrive_once(plan, carried):
    """Follows the blocks through the stages, with each rank's cache as a plain set."""
    states = [Carried(), *map(carried, plan.cuts), Carried()]
    caches, seen = [set() for _ in range(plan.ranks)], [set() for _ in range(plan.ranks)]
    for stage, (needed, passed) in zip(plan.stages, pairwise(states), strict=True):
        assert sorted(stage.received + stage.cached) == list(needed.blocks)
        assert not seen[stage.rank] & set(stage.received)
        assert caches[stage.rank] == set(stage.cached)
        assert set(stage.kept) <= set(passed.blocks)
        caches[stage.rank] = set(stage.kept)
        seen[stage.rank] |= {*needed.blocks, *passed.blocks}
    assert not any(caches)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_plans(seed):
    generator = random.Random(seed)
    for _ in range(600):
        plan, carried, microbatches, orders = random_case(generator)
        assert_blocks_arrive_once(plan, carried)
        costs = {(kind, stage.index): generator.choice([1, 1, 2, 7.5]) for kind in Pass for stage in plan.stages}
        programs = make_programs(plan, orders, lambda compute, costs=costs: costs[compute[:2]])
        check_programs(plan, [with_replica_exchanges(program, overlaps=True) for program in programs])

        actions = Counter(type(action) for program in programs for action in program)
        assert actions[Compute] == len(plan.stages) * microbatches * len({compute.kind for compute in orders[0]})
        sent = sum(action.message.tensors for program in programs for action in program if isinstance(action, Send))
        assert sent == 2 * microbatches * sum(plan.forward_tensors)

        own_stages = [[stage.index for stage in plan.stages_on(rank)] for rank in range(plan.ranks)]
        forwards = [evaluation_order(stages, microbatches) for stages in own_stages]
        check_programs(plan, make_programs(plan, forwards, lambda compute, costs=costs: costs[compute[:2]]))


def two_rank_programs():
    plan = make_plan([0, 1, 0, 1], [1, 2, 3], 4, lambda _: Carried(live=1))
    return plan, make_programs(plan, [training_order("interleaved", rank, 2, 2, 4) for rank in (0, 1)], lambda _: 1)


def swap_first_two(program, kind):
    first, second = [i for i, action in enumerate(program) if isinstance(action, kind)][:2]
    program[first], program[second] = program[second], program[first]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda programs: swap_first_two(programs[1], Receive), "would be matched with"),
        (lambda programs: swap_first_two(programs[0], Compute), "is sent before"),
        (lambda programs: programs[0].remove(next(a for a in programs[0] if isinstance(a, Release))), "never freed"),
        (lambda programs: programs[1].insert(0, Compute(Pass.FORWARD, 1, 0)), "runs before"),
        (lambda programs: programs[0].sort(key=lambda action: not isinstance(action, Receive)), "deadlock"),
    ],
)
def test_the_check_finds_faults(spoil, complaint):
    plan, programs = two_rank_programs()
    spoil(programs)
    with pytest.raises(ScheduleError, match=complaint):
        check_programs(plan, programs)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda program: program.append(program.pop(1)), "before its weights are gathered"),
        (lambda program: program.insert(9, Reduce(2)), "while its gradients are in flight"),
        (lambda program: program.insert(5, Gather(0)), "repeated"),
        (lambda program: program.remove(Reduce(0)), "never reduced"),
    ],
)
def test_the_check_finds_faults_between_replicas(spoil, complaint):
    plan, programs = two_rank_programs()
    programs = [with_replica_exchanges(program, overlaps=True) for program in programs]
    check_programs(plan, programs)
    spoil(programs[0])
    with pytest.raises(ScheduleError, match=complaint):
        check_programs(plan, programs)


def test_default_cuts_even_out_the_ranks_where_stages_cannot_be_even():
    def busiest(cuts):
        stages = [sum(costs[a:b]) for a, b in pairwise([0, *(cut + 1 for cut in cuts), len(costs)])]
        return max(sum(stages[rank::2]) for rank in range(2))

    costs, live = (0.01, *[1] * 16, 10), (0,) * 17
    assert busiest(balanced_cuts(costs, 4, live)) == 15
    assert busiest(default_cuts(costs, live, "interleaved", 2, 2, 8)) == pytest.approx(13, abs=0.02)


def most_stages_in_flight(order, freed_by):
    return max(accumulate((compute.kind is Pass.FORWARD) - (compute.kind is freed_by) for compute in order))


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 9), (4, 8), (8, 32)])
def test_zbv_has_no_more_layers_in_flight_than_the_first_rank_of_1f1b(ranks, microbatches):
    first_rank = most_stages_in_flight(training_order("1f1b", 0, ranks, 1, microbatches), Pass.BACKWARD)
    assert first_rank == ranks
    for rank in range(ranks):  # its stages are half as long
        assert most_stages_in_flight(training_order("zbv", rank, ranks, 2, microbatches), Pass.WEIGHTS) <= 2 * ranks
