"""What makes a step fast, checked by counting and never by the clock."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reference
from attnres_train.planning.traffic import residual_traffic
from attnres_train.residual.scheme import scheme_for
from attnres_train.training import job
from benchmarks.speed import clock
from benchmarks.speed.whole_step import config_for, started_engine
from ranks import run_ranks
from small import (
    assert_close,
    engine_for,
    gradients_of,
    metrics_of,
    own_rows,
    perturb,
    random_batch,
    small_config,
    state_of,
)
from tracing import traced

ROOT = Path(__file__).parents[2]


def compiled_step(config, batch, compiler):
    if compiler == "traced":
        job.inductor = traced
    with engine_for(config) as engine:
        perturb(engine)
        graphs = []
        for own in (random_batch(config, seed=1), batch):
            result = engine.compute_gradients(own_rows(engine, own))
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return (state_of(engine), result, gradients_of(engine)), graphs


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["traced", "inductor"])
def test_compiled_chains_give_the_references_gradients_and_compile_once(compiler):
    """Under expert parallelism the experts' tokens differ in number from pass to pass."""
    device = "run.device=cuda run.share_gpus=true train.dtype=float32" if torch.cuda.is_available() else ""
    config = small_config(f"train.compile=true residual=prenorm parallel.ep=2 train.recompute=selective {device}")
    batch = random_batch(config, scored=[16, 3, 0, 9])
    ((state, result, gradients), graphs), _ = run_ranks(2, compiled_step, config, batch, compiler, timeout=280)
    loss, expected = reference.loss_and_gradients(state, batch, config)
    assert_close(gradients, expected, 5e-5)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert graphs[0] == graphs[1] >= 10


def test_a_missing_compiler_is_named(train):
    assert "train.compile=false" in train(1, "train.compile=true", code=2, before=lose_the_compiler).stderr


def lose_the_compiler():
    os.environ["CXX"] = "no-such-compiler"


def count_steps(configs):
    from benchmarks.counts.__main__ import count
    from benchmarks.counts.on_meta import whole_step, with_gpu_kernels

    with with_gpu_kernels():
        return [count(whole_step(config), compiled=False) for config in configs]


def test_only_a_steps_end_waits_for_the_device_and_experts_add_no_launches():
    sizes = ["train.global_batch=2 model.layers=4", "train.global_batch=1", "train.global_batch=1 model.moe.experts=32"]
    configs = [small_config(f"train.dtype=bfloat16 {size}") for size in sizes]
    ((longer, small, many_experts),) = run_ranks(1, count_steps, configs)
    assert small["waits"] == longer["waits"] == 3  # for the loss, the experts' load and the gradient's norm
    assert many_experts["launches"] == small["launches"] < longer["launches"]


def count_the_main_step():
    from benchmarks.counts.__main__ import FAST, count_step
    from benchmarks.counts.on_meta import with_gpu_kernels

    with with_gpu_kernels():
        return count_step(FAST)


def test_the_fast_paths_keep_the_main_step_within_its_launches_and_bytes():
    (counted,) = run_ranks(1, count_the_main_step)
    assert counted["launches"] < 7000
    assert counted["gb_outside_products"] < 750
    assert counted["waits"] == 3


def count_paths(cases):
    from benchmarks.counts.__main__ import count
    from benchmarks.counts.on_meta import META, with_gpu_kernels
    from benchmarks.speed.residual_path import Case, make_step

    with with_gpu_kernels():
        return [count(make_step(arm, Case(1024, 2**16, 24, size), META))["gb"] for arm, size in cases]


def test_planned_traffic_is_what_the_kernels_move():
    cases = {"prenorm": ("prenorm", 6), "block": ("ours", 6), "full": ("ours", 1)}
    for name, counted in zip(cases, run_ranks(1, count_paths, list(cases.values()))[0], strict=True):
        config = small_config(f"model.layers=12 residual={name} residual.block_size=6")
        traffic = residual_traffic(scheme_for(config.residual, config.model), range(24), True, False)
        assert sum(traffic) * 1024 * 2**16 * 2 / 1e9 == pytest.approx(counted, rel=0.05), name


def test_chosen_steps_and_ranks_are_traced_and_train_as_ever(train, tmp_path):
    train(2, "parallel.pp=2 train.steps=3 profile.steps=[2] profile.ranks=[1]")
    train(2, "parallel.pp=2 train.steps=3", name="plain")
    (path,) = (tmp_path / "run" / "traces").iterdir()
    assert path.name == "step_00000002_rank_00001.json.gz"
    names = {event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]}
    assert names >= {"gradients", "update", "head", "sublayer 5: MoE", "backward: stage 1, microbatch 1"}
    losses = [[row["loss"] for row in metrics_of(tmp_path / name)] for name in ("run", "plain")]
    assert losses[0] == losses[1]


def test_a_trace_that_cannot_be_written_costs_no_run(train, tmp_path):
    assert "profile.ranks=[4]" in train(1, "profile.steps=[1] profile.ranks=[4]", code=2).stderr
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "traces").touch()
    outcome = train(1, "train.steps=2 profile.steps=[1]")
    assert "Training goes on" in outcome.stdout + outcome.stderr


def starting_weights(paths):
    with started_engine(config_for("436m-gqa", f"train.fast_paths=[{paths}]", torch.device("cpu"))) as engine:
        return state_of(engine)


def test_the_forms_of_a_step_start_from_the_same_weights():
    assert_close(*(run_ranks(1, starting_weights, paths)[0] for paths in ("", "fused_experts")), 0)


def test_kernels_on_two_streams_count_once_as_busy_time():
    assert clock.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def outputs_and_gradients(arms):
    from benchmarks.speed.residual_path import Case, make_step

    return [make_step(arm, Case(24, 3, 4, size), torch.device("cpu"))() for arm, size in arms]


def test_the_timed_residual_path_is_the_papers():
    (gradients,) = run_ranks(1, outputs_and_gradients, [("ours", 3), ("equation", 3), ("ours", 1), ("equation", 1)])
    for ours, equation in (gradients[:2], gradients[2:]):
        assert_close(
            {"all": torch.cat([g.flatten() for g in ours])}, {"all": torch.cat([g.flatten() for g in equation])}, 1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "row", ["residual", "residual-sizes", "overhead-48b", "overhead-436m", "throughput", "idle", "tiles"]
)
def test_each_benchmark_rehearses(row, tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed", row, "--rehearse", "--out", tmp_path / "out.json"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=280)
    record = json.loads((tmp_path / "out.json").read_text())
    assert record["versions"]["torch"] == torch.__version__
    assert record["results"].pop("rehearsal")
    assert any(record["results"].values())
