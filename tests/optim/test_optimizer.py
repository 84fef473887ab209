import math

import pytest
import torch

import reference
from attnres_train.data.batch import Batch
from attnres_train.loading import load_config
from attnres_train.optim import muon
from attnres_train.optim.config import OptimConfig
from attnres_train.training.job import join_job
from attnres_train.verify.one_process import record
from attnres_train.verify.shrink import shrink
from ranks import run_ranks
from small import (
    HYBRID,
    assert_close,
    engine_for,
    gradients_of,
    own_rows,
    perturb,
    random_batch,
    small_config,
    state_of,
)
from turns import slow

LR = 0.1


def three_steps(config, first_seed=0):
    steps = []
    with engine_for(config) as engine:
        perturb(engine)
        for number, seed in enumerate(range(first_seed, first_seed + 3)):
            before, result = state_of(engine), engine.compute_gradients(own_rows(engine, random_batch(config, seed)))
            gradients = gradients_of(engine)
            engine.update(LR, result.grad_norm, number)
            steps.append((before, result, gradients, state_of(engine)))
    return steps


def assert_gradients_close(found, state, batch, config, tolerance=5e-5):
    """A gradient is a sum over the batch, and its rounding error is proportional to the terms, not to the sum.

    In a tensor of a few elements, such as mHC's scales, the terms can all but cancel by chance, and the relative error
    of what is left has no bound. Such a tensor is held to the same tolerance against the root of its sequences'
    summed squares, which is the size that the sum has on average.
    """
    expected = reference.loss_and_gradients(state, batch, config)[1]
    errors = {name: (found[name] - wanted).norm() for name, wanted in expected.items() if wanted.numel() <= 4}
    cancelled = [name for name, error in errors.items() if error > tolerance * expected[name].norm()]
    sequences = [Batch(*parts) for parts in zip(*(part.split(1) for part in batch), strict=True)] if cancelled else []
    terms = [reference.loss_and_gradients(state, sequence, config)[1] for sequence in sequences]
    for name in cancelled:
        size = torch.stack([term[name] for term in terms]).norm() / len(terms)
        assert errors[name] <= tolerance * size, f"{name}: {errors[name] / size:.1e}"
    assert_close(found | {name: expected[name] for name in cancelled}, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 60, 3))
def test_gradients_of_few_elements_hold_for_any_seed(seed):
    config = small_config(f"train.global_batch=8 optim.clip_norm=0.5 {HYBRID} residual=mhc")
    for number, (before, _, gradients, _) in enumerate(run_ranks(1, three_steps, config, seed)[0]):
        batch = random_batch(config, seed + number)
        assert_gradients_close(gradients, before, batch, config)
    gradients["layers.2.mlp.mhc_scales"] *= 1.01
    with pytest.raises(AssertionError, match="mhc_scales"):
        assert_gradients_close(gradients, before, batch, config)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "optim=adamw"),
        (1, "optim.clip_norm=1000"),
        (1, "train.micro_batch=1"),
        (1, "train.micro_batch=4"),
        (4, "parallel.tp=2 parallel.ep=2"),
        *slow(
            (2, f"{HYBRID} residual=mhc parallel.tp=2"),
            (4, "train.micro_batch=2"),
            (4, "optim=adamw parallel.pp=2 model.tie_embeddings=true"),
        ),
    ],
)
def test_updates_follow_the_equations_in_any_layout(world, overrides):
    """Accumulate, reduce, clip, momentum, orthogonalise; each whole matrix of a fused or stacked weight."""
    config = small_config(f"train.global_batch=8 optim.clip_norm=0.5 {overrides}")
    for number, (before, result, gradients, after) in enumerate(run_ranks(world, three_steps, config)[0]):
        assert (result.grad_norm > config.optim.clip_norm) == ("1000" not in overrides)
        assert_gradients_close(gradients, before, random_batch(config, number), config)
        changes = {name: after[f"weight/{name}"].double() - before[f"weight/{name}"] for name in gradients}
        # From zero momentum, an expert with few tokens has a gradient of low rank. The iteration magnifies
        # float32 rounding in its null space 500 times, which only the end-to-end tolerance allows for.
        matrices = {name for name in changes if f"muon_momentum/{name}" in before}
        expected = reference.updates(before, gradients, config.optim, LR, number + 1)
        for names, tolerance in [(matrices, 1e-3), (changes.keys() - matrices, 1e-5)]:
            assert_close({name: changes[name] for name in names}, {name: expected[name] for name in names}, tolerance)


@pytest.mark.parametrize("shape", [(3, 24, 56), (2, 56, 24), (1, 1, 8)])
def test_orthogonalisation_equals_the_polynomial_on_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = {i: reference.newton_schulz(matrix.double()) for i, matrix in enumerate(matrices)}
    assert_close(dict(enumerate(muon.orthogonalise(matrices))), expected, 1e-5)
    assert not muon.orthogonalise(torch.zeros(shape)).any()


def orthogonalised_shapes(config):
    shapes, original = [], muon.orthogonalise

    def spy(matrices):
        shapes.extend([tuple(matrices.shape[1:])] * len(matrices))
        return original(matrices)

    muon.orthogonalise = spy
    with engine_for(config) as engine:
        engine.update(LR, engine.compute_gradients(own_rows(engine, random_batch(config))).grad_norm, 0)
        return shapes, state_of(engine)


def test_the_job_orthogonalises_each_whole_matrix_once():
    results = run_ranks(4, orthogonalised_shapes, small_config("parallel.tp=2 parallel.ep=2"))
    matrices = [tensor.shape for name, tensor in results[0][1].items() if name.startswith("muon_momentum/")]
    assert sorted(shape for shapes, _ in results for shape in shapes) == sorted(map(tuple, matrices))


def optimizer_bytes(config):
    with engine_for(config) as engine:
        return sum(shard.values.nbytes for shard in engine.optimizer.shards(with_copies=True))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_optimizer_memory_falls_with_data_parallelism(optimizer):
    config = load_config(["run.device=cpu", f"optim={optimizer}"])
    (whole,) = run_ranks(1, optimizer_bytes, config)
    for world in (2, 4, 8):
        shares = run_ranks(world, optimizer_bytes, config)
        assert sum(shares) == whole
        assert max(shares) <= 1.15 * whole / world


def test_the_query_multiplier_scales_the_queries_updates_alone():
    plain, faster = (run_ranks(1, three_steps, small_config(f"residual.query_lr_multiplier={m}"))[0][0] for m in (1, 3))
    for name in plain[2]:
        change, faster_change = (step[3][f"weight/{name}"] - step[0][f"weight/{name}"] for step in (plain, faster))
        assert_close({name: faster_change}, {name: change * (3 if name.endswith("depth_query") else 1)}, 1e-5)


def logit_in_verify(config):
    with join_job([config]) as job:
        return record(config, job.begin(config)[1]).result.metrics["max_attention_logit"]


@pytest.mark.parametrize("model", ["model.qk_norm=false", "model=tiny_k3"])
def test_verify_makes_a_usual_qk_clip_act(model):
    given = load_config(f"{model} model.layers=1 train.global_batch=2 optim.qk_clip=100 run.device=cpu".split())
    config = shrink(given, given.layout(1))
    assert run_ranks(1, logit_in_verify, config)[0] > config.optim.qk_clip


def clip_without_learning(config, batch):
    with engine_for(config) as engine:
        before, result = state_of(engine), engine.compute_gradients(own_rows(engine, batch))
        engine.update(0.0, result.grad_norm, 0)
        return before, result.metrics["max_attention_logit"], state_of(engine)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "model.attention=[gqa]"),
        (4, "model.attention=[mla] model.mla.rope=true parallel.tp=2 parallel.cp=2"),
        *slow(
            (2, "model.attention=[gqa] model.kv_heads=4 data.separate_documents=true"),
            (4, "model.attention=[swa] model.swa.window=3 parallel.cp=4 model.heads=4 data.separate_documents=true"),
        ),
    ],
)
def test_qk_clip_brings_each_head_that_is_over_the_limit_down_to_it(world, overrides):
    common = f"{HYBRID} model.layers=1 model.qk_norm=false {overrides}"
    batch = random_batch(small_config(common))

    def largest(state):
        seen = reference.forward(reference.weights_in(state), batch, small_config(common))
        return seen.largest_logits["layers.0.attention"]

    before, reported, unclipped = run_ranks(
        world, clip_without_learning, small_config(f"{common} optim.qk_clip=99"), batch
    )[0]
    assert reported == pytest.approx(max(largest(before)), rel=1e-5)
    assert largest(unclipped) == largest(before)
    limit = sum(sorted(largest(before))[1:3]) / 2  # two heads lie above it
    after = run_ranks(world, clip_without_learning, small_config(f"{common} optim.qk_clip={limit}"), batch)[0][2]
    assert largest(after) == pytest.approx([min(logit, limit) for logit in largest(before)], rel=1e-5)


def test_cosine_schedule():
    rate = OptimConfig(lr=2.0, warmup_steps=4, min_lr_ratio=0.1).learning_rate
    assert [rate(step, 12) for step in (1, 4, 8, 12)] == pytest.approx([0.5, 2.0, 1.1, 0.2])
    assert rate(6, 12) == pytest.approx(0.2 + 0.9 * (1 + math.sqrt(0.5)))
    assert rate(2, 2) == 1.0  # a run that ends within its warm-up


def test_warmup_stable_decay_schedule():
    rate = OptimConfig(lr=2.0, schedule="wsd", warmup_steps=2, decay_fraction=0.4, min_lr_ratio=0.0).learning_rate
    assert [rate(step, 10) for step in range(1, 11)] == pytest.approx([1, 2, 2, 2, 2, 2, 1.5, 1, 0.5, 0])
    assert OptimConfig(lr=2.0, schedule="wsd", warmup_steps=0, decay_fraction=0).learning_rate(10, 10) == 2.0
