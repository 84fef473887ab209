"""Training under the rules of CUDA graphs, which `SimulatedPool` enforces on a CPU. The GPU check runs real ones."""

import pytest
import torch

from attnres_parallel.runtime.graphs import Replay, between_graphs
from ranks import run_ranks
from simulated_graphs import CaptureError, SimulatedPool, simulate_graphs
from small import (
    HYBRID,
    K3,
    K3_METHODS,
    assert_close,
    engine_for,
    metrics_of,
    own_rows,
    perturb,
    random_batch,
    small_config,
    state_of,
)
from turns import slow

CPU = torch.device("cpu")


def steps(config):
    """The rate, the batch and the scored tokens change, the third step is skipped, and validation comes between."""
    simulate_graphs()
    results = []
    with engine_for(config) as engine:
        perturb(engine)
        for step in range(4):
            scored = [config.train.seq_len - step] * config.train.global_batch
            batch = own_rows(engine, random_batch(config, step, scored))
            results.append(engine.compute_gradients(batch))
            if step != 2:
                engine.update(0.01 * (step + 1), results[-1].grad_norm, step)
            if step == 1:
                results.append(engine.evaluate(batch))
        return results, state_of(engine), SimulatedPool.replays


@pytest.mark.parametrize(
    ("world", "paths", "overrides"),
    [
        (1, "", f"{HYBRID} model.qk_norm=false optim.qk_clip=0.5 train.global_batch=2"),
        (4, "", "parallel.pp=2 parallel.vpp=2 model.tie_embeddings=true train.recompute=full"),
        *slow(
            (1, "", f"{K3} {K3_METHODS} model.layers=2 train.global_batch=1"),
            (2, "", "parallel.pp=2 parallel.schedule=zbv train.recompute=selective train.dtype=bfloat16 optim=adamw"),
            (
                4,
                "",
                "parallel.tp=2 parallel.cp=2 train.global_batch=2 model.layers=2 model.mtp_layers=1 model.z_loss=0.1",
            ),
            (
                1,
                "fused_experts,fused_max_logit,fused_wgrad,",
                "residual.kernels=triton model.layers=2 model.moe.experts=2 train.seq_len=5 train.global_batch=1 "
                "model.qk_norm=false optim.qk_clip=0.5",
            ),
        ),
    ],
)
def test_replayed_steps_are_bit_equal_to_launched_ones(world, paths, overrides):
    launched, replayed = (
        run_ranks(world, steps, small_config(f"{overrides} train.fast_paths=[{paths}{last}]"))[0]
        for last in ("chunked_loss", "chunked_loss,cuda_graphs")
    )
    assert replayed[0] == launched[0]
    assert_close(replayed[1], launched[1], 0)
    assert launched[2] == 0 < 5 <= replayed[2]  # three steps' passes, and two updates


def test_a_run_with_graphs_validates_saves_and_resumes_bit_for_bit(train, tmp_path):
    keys = "model.layers=2 train.global_batch=2 parallel.pp=2 diagnostics.every=2"
    keys += " train.start_batch=1 train.ramp_tokens=64"
    train(2, f"{keys} train.fast_paths=[]", name="launched")
    for stop in (3, 6):
        train(2, f"{keys} train.fast_paths=[cuda_graphs] train.stop_at={stop}", before=simulate_graphs)
    launched, replayed = (
        [(row["loss"], row["grad_norm"], row.get("val_loss"), row["pipeline_bytes"]) for row in metrics_of(folder)]
        for folder in (tmp_path / "launched", tmp_path / "run")
    )
    assert replayed == launched


def captured(function, *inputs):
    replay = Replay(SimulatedPool(CPU))
    for _ in range(2):
        replay(function, *inputs)
    return replay


def test_a_replay_runs_the_host_calls_in_their_places_and_no_other_python():
    seen, calls, total = [], [], torch.zeros(2)

    def function(values):
        calls.append(None)
        doubled = 2 * values
        between_graphs(lambda tensor: seen.append(tensor.tolist()), doubled)
        total.add_(doubled)

    captured(function, torch.ones(2))(function, torch.tensor([3.0, 4.0]))
    assert len(calls) == 2
    assert seen == [[2, 2], [2, 2], [6, 8]]
    assert total.tolist() == [10, 12]


@pytest.mark.parametrize(
    "function", [lambda x: x.sum().item(), torch.Tensor.nonzero, lambda x: x.tolist(), lambda x: x + torch.tensor([1])]
)
def test_the_simulation_refuses_what_a_capture_would(function):
    with pytest.raises(CaptureError):
        captured(function, torch.ones(2))


def test_the_simulation_notices_a_tensor_that_has_been_replaced():
    state = [torch.ones(2)]
    replay = captured(lambda: state[0] * 2)
    state[0] = torch.zeros(2)
    with pytest.raises(CaptureError, match="freed"):
        replay(lambda: None)
