"""Ways in which other trainers' results have depended on the layout."""

import math
from dataclasses import replace

import pytest
import torch

import reference
from attnres_parallel.params.gradients import squared_gradient_norm
from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.checkpoint.folder import Checkpoints, load
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.schema.cost import part_costs
from attnres_train.verify.one_process import gradient_shards
from ranks import run_ranks
from small import (
    assert_close,
    engine_for,
    gradients_of,
    own_rows,
    perturb,
    random_batch,
    routers_of,
    small_config,
    state_of,
    step_of,
)
from turns import slow

TIED_EVERYWHERE = "model.tie_embeddings=true parallel.pp=2 parallel.vpp=2 parallel.tp=2 parallel.ep=2"


def assert_step_equals_reference(world, config, batch):
    state, result, gradients = run_ranks(world, step_of, config, batch)[0]
    loss, expected = reference.loss_and_gradients(state, batch, config)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert_close(gradients, expected, 5e-5)
    return gradients


@pytest.mark.parametrize("scored", [[1, 15], [0, 7]])
@pytest.mark.parametrize(
    ("world", "overrides"),
    [(1, ""), (2, ""), (2, "parallel.cp=2"), *slow((1, "train.micro_batch=2"), (4, "parallel.pp=2 parallel.vpp=2"))],
)
def test_the_loss_is_a_token_sum_over_the_global_count(world, overrides, scored):
    config = small_config(f"train.global_batch=2 {overrides}")
    assert_step_equals_reference(world, config, random_batch(config, scored=scored))


@pytest.mark.parametrize(
    ("world", "overrides"),
    [(1, "train.micro_batch=4"), (1, ""), (2, "parallel.tp=2"), (2, "parallel.cp=2"), (4, "parallel.pp=2")],
)
def test_the_balance_loss_alone(world, overrides):
    config = small_config(overrides)
    gradients = assert_step_equals_reference(world, config, random_batch(config, scored=[0] * 4))
    assert gradients["layers.1.mlp.router"].any()
    assert not gradients["head"].any()


@pytest.mark.parametrize(("world", "ep"), [(4, 2), *slow((2, 1), (2, 2), (4, 1))])
def test_expert_gradients_do_not_scale_with_expert_parallelism(world, ep):
    config = small_config(f"parallel.ep={ep}")
    assert_step_equals_reference(world, config, random_batch(config))


def norm_of(config, values):
    with engine_for(config) as engine:
        for shard in gradient_shards(engine):
            shard.values.fill_(values.get(shard.name, values["otherwise"]))
        return (
            all_reduce(squared_gradient_norm(engine.optimizer_shards, engine.groups.device), engine.groups.world)
            .sqrt()
            .item()
        )


def test_the_norm_counts_the_experts_of_all_ranks():
    root = math.sqrt(24 * 32)
    values = {"layers.1.mlp.experts.0.up": 3 / root, "layers.1.mlp.experts.7.up": 4 / root, "otherwise": 0}
    assert run_ranks(2, norm_of, small_config("parallel.ep=2"), values) == pytest.approx([5, 5])


@pytest.mark.parametrize(("world", "overrides"), [(4, "parallel.pp=2 model.tie_embeddings=true"), (8, TIED_EVERYWHERE)])
def test_the_norm_counts_every_parameter_once(world, overrides):
    config = small_config(overrides)
    state = run_ranks(1, step_of, replace(config, parallel=small_config().parallel), random_batch(config))[0][0]
    parameters = sum(tensor.numel() for name, tensor in state.items() if name.startswith("weight/"))
    assert sum(cost.parameters for cost in part_costs(config)) == parameters
    assert run_ranks(world, norm_of, config, {"otherwise": 1}) == pytest.approx([math.sqrt(parameters)] * world, 1e-12)


def weights_after_steps(config):
    with engine_for(config) as engine:
        for step in range(3):
            result = engine.compute_gradients(own_rows(engine, random_batch(config, step)))
            engine.update(0.01, result.grad_norm, step)
        shards = engine.runner.parameter_shards()
        return {(shard.name, shard.start): shard.values.clone() for shard in shards}


@pytest.mark.parametrize("dtype", ["bfloat16", *slow("float32")])
def test_every_copy_of_a_weight_stays_bit_equal(dtype):
    copies = {}
    for weights in run_ranks(8, weights_after_steps, small_config(f"{TIED_EVERYWHERE} train.dtype={dtype}")):
        for key, values in weights.items():
            copies.setdefault(key, []).append(values)
    assert len(copies["embedding", (0, 0)]) == 4  # two ends x two data-parallel ranks
    assert len(copies["output.depth_query", (0,)]) == len(copies["layers.1.mlp.router", (0, 0)]) == 4
    for key, (first, *others) in copies.items():
        assert all(torch.equal(first, other) for other in others), key


def initial_state(config):
    with engine_for(config) as engine:
        return state_of(engine)


def test_one_seed_gives_the_same_weights_in_any_layout():
    (alone,) = run_ranks(1, initial_state, small_config())
    for world, layout in [(2, ""), (3, "parallel.pp=3 parallel.vpp=2"), (4, "parallel.tp=2 parallel.ep=4")]:
        assert_close(run_ranks(world, initial_state, small_config(layout))[0], alone, 0)

    (reseeded,) = run_ranks(1, initial_state, small_config("run.seed=1"))
    matrices = [w for state in (alone, reseeded) for name, w in state.items() if "weight/" in name and w.dim() == 2]
    assert len({tuple(matrix.flatten()[:4].tolist()) for matrix in matrices}) == len(matrices)
    assert torch.cat([matrix.flatten() for matrix in matrices]).std() == pytest.approx(0.1, rel=0.01)
    assert not any(tensor.any() for name, tensor in alone.items() if name.endswith("depth_query"))


def bias_after_a_step(config, batch, evaluate):
    with engine_for(config) as engine:
        perturb(engine)
        before = state_of(engine)
        for _ in range(evaluate):
            engine.evaluate(own_rows(engine, random_batch(config, 1)))
        result = engine.compute_gradients(own_rows(engine, batch))
        for _ in range(evaluate):
            engine.evaluate(own_rows(engine, random_batch(config, 2)))
        engine.update(0.01, result.grad_norm, 0)
        return before, state_of(engine), (result.metrics["expert_load_min"], result.metrics["expert_load_max"])


@pytest.mark.parametrize(
    ("world", "overrides", "evaluate"),
    [
        (1, "", 0),
        (4, "parallel.pp=2 train.recompute=full", 1),
        *slow((4, "parallel.tp=2 train.recompute=selective", 1)),
    ],
)
def test_the_bias_moves_once_by_the_whole_batch(world, overrides, evaluate):
    config = small_config(overrides)
    batch = random_batch(config)
    before, after, load = run_ranks(world, bias_after_a_step, config, batch, evaluate)[-1]
    counts = reference.forward(reference.weights_in(before), batch, config).counts
    for router, count in counts.items():
        name = f"buffer/{router}_bias"
        assert torch.equal(after[name], before[name] + 1e-3 * (count.double().mean() - count).sign().float())
    everywhere = torch.cat(list(counts.values()))
    assert load == pytest.approx((int(everywhere.min()) / 16, int(everywhere.max()) / 16))


def rebalance_close_counts(config):
    with engine_for(config) as engine:
        (router,) = routers_of(engine)
        router.weight.data.zero_()[:, 0] = torch.tensor([1.0, -1.0])
        rows = torch.zeros(40840 + 40900, 32, dtype=torch.bfloat16)
        rows[:40840, 0], rows[40840:, 0] = 1, -1
        router.bias += 8  # where bf16 could not take a step of 0.001
        routing = router(rows, 1)
        engine.model.collect(AuxOutputs(reports={engine.model.stage(0).sublayer(3): routing}))
        engine.model.after_update(None)
        return routing.counts, router.bias


def test_close_counts_are_told_apart_in_bfloat16():
    config = small_config("train.dtype=bfloat16 model.layers=2 model.moe.experts=2 model.moe.top_k=1")
    ((counts, bias),) = run_ranks(1, rebalance_close_counts, config)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [40840, 40900])
    assert bias.tolist() == pytest.approx([8.001, 7.999], abs=1e-6)


def starve_save_and_load(config, folder):
    """The second half of the experts, one rank's share, never gets a token."""
    with engine_for(config) as engine:
        for router in routers_of(engine):
            router.bias[4:] = -10
        live = []
        for step in range(2):
            result = engine.compute_gradients(own_rows(engine, random_batch(config, step)))
            gradients = gradients_of(engine)
            engine.update(0.01, result.grad_norm, step)
            checkpoints = Checkpoints(folder / str(step), engine.groups.control)
            path = checkpoints.save(Manifest(Progress(step), {}, [], []), engine.shards(with_copies=False))
            live.append((path, state_of(engine), [router.bias.clone() for router in routers_of(engine)]))
        for path, state, biases in live:
            for shard in engine.shards(with_copies=True):
                shard.values.fill_(torch.nan)
            load(path, Manifest.read(path), engine.shards(with_copies=True), engine.groups.control)
            assert_close(state_of(engine), state, 0)
            assert all(torch.equal(router.bias, bias) for router, bias in zip(routers_of(engine), biases, strict=True))
        return gradients, [state["buffer/layers.1.mlp.router_bias"] for _, state, _ in live]


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (2, "parallel.ep=2"),
        *slow((4, "parallel.pp=2"), (4, "parallel.ep=2 parallel.pp=2 parallel.schedule=zbv train.recompute=full")),
    ],
)
def test_starved_experts_train_save_and_load_with_the_live_bias(world, overrides, tmp_path):
    gradients, (first_bias, second_bias) = run_ranks(world, starve_save_and_load, small_config(overrides), tmp_path)[0]
    assert gradients["layers.1.mlp.experts.0.down"].any()
    assert not any(gradients[f"layers.1.mlp.experts.{e}.{part}"].any() for e in range(4, 8) for part in ("up", "down"))
    assert (second_bias - first_bias)[4:].tolist() == pytest.approx([1e-3] * 4, rel=1e-2)
