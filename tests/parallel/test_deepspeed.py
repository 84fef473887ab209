"""Real DeepSpeed against the default engine, step by step. One set of ranks serves many cases."""

import gc
import math
import os
import weakref
from dataclasses import replace

import pytest
import torch

from attnres_parallel.deepspeed import start
from attnres_parallel.ops.linear import Gemm
from attnres_parallel.params.sharding import ParameterStore
from attnres_train.optim import muon
from attnres_train.schema.cost import part_costs
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from attnres_train.verify.compare import GRADIENT_TOLERANCE, OPTIMIZER_TOLERANCE, compare_with_one_process
from attnres_train.verify.one_process import gradient_shards
from ranks import run_ranks
from small import (
    HYBRID,
    OTHER_SCHEMES,
    assert_close,
    gradients_of,
    own_rows,
    perturb,
    random_batch,
    routers_of,
    small_config,
    state_of,
)
from turns import slow

BASE = "parallel.engine=deepspeed model.layers=2 model.moe.experts=4"
BF16 = "train.dtype=bfloat16"
PLACEMENTS = [
    *(f"parallel.zero={stage} parallel.offload={offload}" for stage in (1, 2, 3) for offload in ("none", "optimizer")),
    "parallel.zero=3 parallel.offload=all",
]
STARVED = "layers.1.mlp.experts.3.up"


def for_each(check, configs):
    if os.environ["WORLD_SIZE"] == "1":  # as without a launcher
        del os.environ["LOCAL_RANK"]
    with join_job(list(configs.values())) as job:
        for name, config in configs.items():
            try:
                check(config, *job.begin(config))
            except Exception as error:
                error.add_note(f"in the case {name}")
                raise


def run_cases(world, check, cases):
    """Each rank takes two microbatches."""
    configs = {case: small_config(f"{BASE} train.global_batch={2 * world} {case}") for case in cases}
    run_ranks(world, for_each, check, configs, timeout=60 + 10 * len(cases))


def equals_one_process(config, layout, groups):
    comparisons = compare_with_one_process(config, layout, groups)
    assert not [str(comparison) for comparison in comparisons if comparison.failures]
    assert len(comparisons[1].errors) > len(part_costs(config))


@pytest.mark.parametrize(
    ("world", "cases"),
    [
        (
            2,
            [
                "parallel.zero=1 optim=adamw",
                "parallel.zero=2 parallel.cp=2",
                "parallel.zero=3 train.recompute=full",
            ],
        ),
        *slow((3, ["parallel.zero=1", "parallel.zero=2 parallel.offload=optimizer", "parallel.zero=3"])),
    ],
)
def test_each_stage_equals_one_process(world, cases):
    run_cases(world, equals_one_process, cases)


def fill(shards, tensors):
    for shard in shards:
        shard.values.copy_(tensors[shard.name][shard.box])


def poison_an_expert(self, gradient, rows, groups, original=Gemm.weight_gradient):
    result = original(self, gradient, rows, groups)
    if groups is not None:
        result[0, 0, 0] = torch.nan
    return result


def keeps_step_with_the_default_engine(config, layout, groups):
    """The default engine is given DeepSpeed's state and gradients, never the reverse, so that leftovers would show."""
    muon.MUON_BATCH_ELEMENTS = 2000  # several exchanges for one shape, and ranks that sit one out
    plain = replace(config, parallel=config.on_torch().parallel)
    zero, default = Engine(config, layout, groups), Engine(plain, plain.layout(layout.world), groups)
    zero.initialise()
    perturb(zero)
    routers_of(zero)[0].bias[3] = -10
    before = state_of(zero)

    for step, fate in enumerate(["applied", "not finite", "spike", "applied"]):
        scored = [(5 * row + step) % 17 for row in range(config.train.global_batch)]  # the first of all scores nothing
        batch = own_rows(zero, random_batch(config, step, scored))
        with pytest.MonkeyPatch.context() as patch:
            if fate == "not finite" and groups.rank == layout.world - 1:
                patch.setattr(Gemm, "weight_gradient", poison_an_expert)
            found = zero.compute_gradients(batch)
        if fate != "applied":
            assert math.isnan(found.grad_norm) == (fate == "not finite")
            continue

        assert_close(state_of(zero), before, 0)
        fill(default.shards(with_copies=True), before)
        default.runner.all_gather_params()
        wanted, gradients = default.compute_gradients(batch), gradients_of(zero)
        assert_close(gradients, gradients_of(default), GRADIENT_TOLERANCE)
        assert not gradients[STARVED].any()
        assert (found.loss, found.grad_norm) == pytest.approx((wanted.loss, wanted.grad_norm), GRADIENT_TOLERANCE)

        fill(gradient_shards(default), gradients)
        for engine in (zero, default):
            engine.update(0.05, found.grad_norm, step)
        after = state_of(zero)
        changes = [{name: state[name] - before[name] for name in before} for state in (after, state_of(default))]
        assert_close(*changes, OPTIMIZER_TOLERANCE)
        before = after
    for shard in zero.runner.parameter_shards():
        assert torch.equal(shard.values, before[f"weight/{shard.name}"].to(zero.dtype)), shard.name


@pytest.mark.slow
def test_skipped_steps_and_starved_experts_leave_nothing_behind():
    cases = [
        f"parallel.zero=2 {BF16} model.qk_norm=false optim.qk_clip=0.5",
        f"parallel.zero=3 parallel.offload=all {BF16}",
        # In bf16 the engines differ by a rounding: only the default one adds a tied table's two gradients in float32.
        "parallel.zero=3 parallel.offload=all model.tie_embeddings=true",
    ]
    run_cases(2, keeps_step_with_the_default_engine, cases)


def gives_zero_to_an_unused_parameter(config, layout, groups):
    engine = Engine(config, layout, groups)
    engine.initialise()
    batch, name = own_rows(engine, random_batch(config)), "layers.1.mlp.shared.down"
    result = engine.compute_gradients(batch)
    assert gradients_of(engine)[name].any()
    engine.update(0.01, result.grad_norm, 0)
    engine.model.stage(0).sublayers["3"].shared = None
    assert engine.compute_gradients(batch).grad_norm > 0
    assert not gradients_of(engine)[name].any()


def weight_bytes(parameters):
    """Of all memory behind them: gathered copies, and stage 3's partitions."""
    tensors = [*parameters, *(each.ds_tensor for each in parameters if getattr(each, "ds_tensor", None) is not None)]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def shares_of_the_weights(config):
    """What a rank holds at most while it starts, at most during steps, and between them."""
    with join_job([config]) as job, pytest.MonkeyPatch.context() as patch:
        import deepspeed

        stores, starting, running = [], [], []

        def spy(owner, name, note):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, **named: note(*args) or original(*args, **named))

        def held():
            return weight_bytes([declared.parameter for declared in stores[0].declared])

        spy(ParameterStore, "check_complete", lambda store, _: stores.append(store))
        for owner, name in [(deepspeed.zero, "Init"), (deepspeed, "initialize")]:
            spy(owner, name, lambda: starting.append(held()))
        for name in ("forward", "weight_gradient"):
            spy(Gemm, name, lambda *_: running.append(held()))
        engine = Engine(config, *job.begin(config))
        engine.initialise()
        for step in range(2):  # it prefetches from the second on
            result = engine.compute_gradients(own_rows(engine, random_batch(config, step)))
            engine.update(0.01, result.grad_norm, step)
        assert len(deepspeed.runtime.zero.parameter_offload.FWD_MODULE_STACK) <= 1
        whole = 4 * sum(cost.parameters for cost in part_costs(config))
        return [count / whole for count in (max(starting), max(running), held())]


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_stage_3_never_holds_all_weights(world):
    keys = f"parallel.zero=3 model.layers=6 optim=adamw train.recompute=full train.global_batch={world}"
    for at_start, in_steps, at_rest in run_ranks(world, shares_of_the_weights, small_config(f"{BASE} {keys}")):
        assert at_rest == pytest.approx(1 / world, abs=0.02)
        assert at_start < at_rest + 0.1
        assert at_rest < in_steps < at_rest + 0.3


def frees_its_memory(config, layout, groups):
    engine = Engine(config, layout, groups)
    engine.initialise()
    engine.update(0.01, engine.compute_gradients(random_batch(config)).grad_norm, 0)
    held = [weakref.ref(tensor) for tensor in (*engine.model.stages.parameters(), engine.runner._engine.optimizer)]
    del engine
    gc.collect()
    assert not any(reference() is not None for reference in held)


def test_a_finished_run_frees_its_memory():
    run_cases(1, frees_its_memory, ["parallel.zero=2", "parallel.zero=3"])


def test_a_parameter_without_a_gradient_gets_zero():
    run_cases(1, gives_zero_to_an_unused_parameter, ["parallel.zero=3"])


def aligns_its_matrices(config, layout, groups):
    """A GPU's grouped product refuses other weights. A CPU's takes any."""
    engine, addresses, forward = Engine(config, layout, groups), [], Gemm.forward
    engine.initialise()

    def note(self, rows, weight, experts):
        addresses.append(weight.data_ptr())
        return forward(self, rows, weight, experts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gemm, "forward", note)
        engine.compute_gradients(random_batch(config))
    assert {address % 16 for address in addresses} == {0}


@pytest.mark.slow
def test_odd_vectors_misalign_no_matrix():
    model = f"{BF16} residual=rezero model.hidden=128"  # gains of a width as round as the matrices'
    run_cases(1, aligns_its_matrices, [f"{placement} {model}" for placement in PLACEMENTS])


def starts_under_mpirun(config, layout, groups):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "1")
        Engine(config, layout, groups)


@pytest.mark.slow
def test_the_local_rank_of_an_outer_mpirun_is_ignored():
    run_cases(1, starts_under_mpirun, ["parallel.zero=2"])


def keeps_step_in_many_partitions(config, layout, groups):
    """As with a model of real size, whose matrices stage 3 spreads over several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "BUCKET_ELEMENTS", 500)
        roles = [partition.role for partition in Engine(config, layout, groups).optimizer_shards]
        assert len(roles) > len(set(roles))
        keeps_step_with_the_default_engine(config, layout, groups)


@pytest.mark.slow
def test_stage_3_with_several_partitions_of_a_role():
    cases = [f"parallel.zero=3 parallel.offload={offload} {BF16}" for offload in ("none", "all")]
    run_cases(2, keeps_step_in_many_partitions, cases)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_placement(world, dtype):
    cases = [f"{placement} train.dtype={dtype}" for placement in PLACEMENTS]
    run_cases(world, keeps_step_with_the_default_engine, cases)
    if world == 2:
        run_cases(world, gives_zero_to_an_unused_parameter, cases)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kernels", ["train.compile=true", "residual.kernels=triton"])
def test_stage_3_with_the_kernels_of_a_gpu(kernels):
    config = small_config(f"{BASE} parallel.zero=3 train.recompute=full {kernels}")
    run_ranks(2, for_each, equals_one_process, {kernels: config}, timeout=540)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_stage_3_with_every_scheme_and_attention(recompute):
    models = [
        *OTHER_SCHEMES,
        "residual=prenorm",
        "residual=full model.moe.shared_experts=0",
        f"model.layers=3 {HYBRID} data.separate_documents=true",
        f"model.layers=3 {HYBRID} parallel.cp=2 model.qk_norm=false optim.qk_clip=0.5",
    ]
    run_cases(2, equals_one_process, [f"parallel.zero=3 train.recompute={recompute} {model}" for model in models])
