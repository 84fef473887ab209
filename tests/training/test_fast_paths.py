"""Each of `train.fast_paths` against the float64 reference, against one plain process, and through a resume."""

import os
from dataclasses import replace

import pytest
import torch

import reference
from attnres_parallel.ops.cross_entropy import chunked_cross_entropy_sum
from attnres_parallel.ops.linear import Linear
from attnres_parallel.runtime.errors import InputError
from attnres_train.kernels.fast_paths import DEFAULT_FAST_PATHS
from attnres_train.model import architecture
from attnres_train.training import job
from attnres_train.training.device import require_fast_paths
from attnres_train.training.job import join_job
from attnres_train.verify.compare import compare_with_one_process
from ranks import run_ranks
from small import assert_close, engine_for, metrics_of, random_batch, small_config, step_of
from tracing import traced
from turns import slow

ALL = "train.fast_paths=[chunked_loss,fused_experts,fused_max_logit,fused_wgrad]"
# The interpreter takes seconds for each expert. 48 tokens make one whole chunk of logits and a short one.
FEW = "model.layers=2 model.moe.experts=4 train.seq_len=24 train.micro_batch=2 train.global_batch=4"
DEVICE = "run.device=cuda run.share_gpus=true train.dtype=float32" if torch.cuda.is_available() else ""


def use_small_chunks():
    architecture.FEWEST_CHUNK_LOGITS = 1


def step_in_chunks(config, batch):
    use_small_chunks()
    job.inductor = traced
    return step_of(config, batch)


def assert_equals_reference(world, overrides, scored):
    config = small_config(f"{overrides} {DEVICE}")
    batch = random_batch(config, scored=scored)
    state, result, gradients = run_ranks(world, step_in_chunks, config, batch, timeout=280)[0]
    loss, expected = reference.loss_and_gradients(state, batch, config)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert_close(gradients, expected, 5e-5)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "train.fast_paths=[] model.qk_norm=false"),
        (1, "train.fast_paths=[chunked_loss] model.tie_embeddings=true"),
        (1, ALL),
        *slow(
            (1, f"{ALL} model.moe.shared_experts=2 train.recompute=selective"),
            (2, "train.fast_paths=[chunked_loss] parallel.engine=deepspeed parallel.zero=3 model.tie_embeddings=true"),
            (2, f"{ALL} parallel.engine=deepspeed parallel.zero=3"),
        ),
    ],
)
def test_gradients_equal_the_reference(world, overrides):
    assert_equals_reference(world, f"{FEW} {overrides}", scored=[24, 3, 0, 9])


def test_what_a_gpu_runs_by_default_equals_the_reference():
    """Compiled, Block on the fused kernels, interleaved."""
    keys = "train.compile=true train.fast_paths=[] residual.kernels=triton parallel.pp=2 parallel.vpp=2"
    sizes = "model.layers=2 model.qk_norm=false train.seq_len=4 train.global_batch=2"
    assert_equals_reference(2, f"{keys} {sizes}", scored=[4, 3])


def test_the_unpadded_read_equals_the_reference():
    keys = (
        "train.fast_paths=[unpadded_read] residual.kernels=triton model.layers=2 train.seq_len=2 train.global_batch=1"
    )
    assert_equals_reference(1, keys, scored=[2])


@pytest.mark.parametrize("overrides", ["", "residual.key_norm=false"])
def test_the_unpadded_read_is_refused_without_the_fused_kernels(overrides):
    with pytest.raises(InputError, match="unpadded_read, which is part of the fused depth kernels"):
        require_fast_paths(small_config(f"train.fast_paths=[unpadded_read] {overrides}"), torch.device("cpu"))
    require_fast_paths(small_config("train.fast_paths=[unpadded_read] residual=prenorm"), torch.device("cpu"))


@pytest.mark.slow
def test_all_paths_compiled_equal_the_reference():
    assert_equals_reference(2, f"{FEW} {ALL} train.compile=true parallel.ep=2", scored=[24, 3, 0, 9])


def compare_in_chunks(config):
    use_small_chunks()
    with join_job([config]) as started:
        return compare_with_one_process(config, *started.begin(config))


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (4, f"{ALL} parallel.tp=2 parallel.ep=2 parallel.pp=2 parallel.schedule=zbv train.recompute=full"),
        *slow(
            (2, f"{ALL} parallel.tp=2 model.tie_embeddings=true"),
            (4, "train.fast_paths=[] parallel.ep=2 parallel.pp=2 parallel.schedule=zbv"),
        ),
    ],
)
def test_layouts_equal_one_plain_process(world, overrides):
    comparisons = run_ranks(world, compare_in_chunks, small_config(f"{FEW} {overrides} {DEVICE}"))[0]
    assert not [str(comparison) for comparison in comparisons if comparison.failures]


def test_a_resume_is_bit_equal_and_may_change_the_paths(train, tmp_path):
    keys = f"{FEW} {ALL} train.global_batch=2 train.steps=3 eval.every=0 diagnostics.every=0"
    train(1, keys, name="unbroken", before=use_small_chunks)
    for stop in (1, 3):
        train(1, f"{keys} train.stop_at={stop}", before=use_small_chunks)
    unbroken, resumed = (
        [(row["loss"], row["grad_norm"]) for row in metrics_of(tmp_path / name)] for name in ("unbroken", "run")
    )
    assert resumed == unbroken
    assert "Fast paths: none" in train(1, f"{keys} train.steps=4 train.fast_paths=[]").stdout


def largest_allocation(config):
    with engine_for(config) as engine, torch.profiler.profile(profile_memory=True) as profile:
        engine.compute_gradients(random_batch(config))
    return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")


def test_chunked_logits_do_not_grow_with_the_microbatch():
    def largest(paths, size):
        sizes = f"model.layers=1 model.vocab_size=65536 train.seq_len=64 train.global_batch=4 train.micro_batch={size}"
        return run_ranks(1, largest_allocation, small_config(f"{sizes} train.fast_paths=[{paths}]"))[0]

    assert largest("chunked_loss", 1) == largest("chunked_loss", 4) == largest("", 4) // 4


def rescale_a_chunked_loss(config):
    with engine_for(config) as engine:
        rows, weight = torch.randn(8, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
        labels, scale = torch.arange(8) % 5, torch.tensor(0.5)
        loss = chunked_cross_entropy_sum(rows, weight, labels, scale, Linear(), engine.groups.tp, 3).objective
        with pytest.raises(RuntimeError, match="not the scale"):
            loss.backward()


def test_a_chunked_loss_refuses_another_gradient_than_it_was_promised():
    run_ranks(1, rescale_a_chunked_loss, small_config())


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("train.fast_paths=[cuda_graphs] parallel.ep=2", "cuda_graphs, which does not work with parallel.ep=2"),
        ("train.fast_paths=[cuda_graphs] data.separate_documents=true", "data.separate_documents"),
        ("train.fast_paths=[cuda_graphs] parallel.engine=deepspeed", "parallel.engine=deepspeed"),
        ("train.fast_paths=[fused_experts] model.backend=te", "fused_experts, which does not work with model.backend"),
        ("train.fast_paths=[graphs]", "cuda_graphs"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        small_config(overrides)


def test_a_default_leaves_out_what_does_not_go_with_the_other_keys(monkeypatch):
    monkeypatch.setitem(DEFAULT_FAST_PATHS, "cuda", frozenset({"cuda_graphs", "fused_experts"}))
    assert small_config().fast_paths_on("cuda") == {"cuda_graphs", "fused_experts"}
    assert small_config("data.separate_documents=true").fast_paths_on("cuda") == {"fused_experts"}
    assert small_config("parallel.ep=2 model.backend=te").fast_paths_on("cuda") == set()


def leave_the_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


@pytest.mark.parametrize("path", ["cuda_graphs", "fused_experts"])
def test_a_cpu_refuses_what_needs_a_gpu(path, train, tmp_path):
    outcome = train(1, f"train.fast_paths=[{path}]", code=2, before=leave_the_interpreter)
    assert f"{path}, which needs a GPU" in outcome.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("capability", "dtype"), [((8, 0), "bfloat16"), ((9, 0), "float32")])
def test_graphs_are_refused_where_the_experts_wait_for_the_device(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    config = small_config(f"train.fast_paths=[cuda_graphs] train.dtype={dtype}")
    with pytest.raises(InputError, match="would wait for the device"):
        require_fast_paths(config, torch.device("cuda"))
    dense = replace(config, model=replace(config.model, moe=replace(config.model.moe, experts=0)))
    require_fast_paths(dense, torch.device("cuda"))
