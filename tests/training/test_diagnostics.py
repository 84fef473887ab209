"""The figures by depth, and that taking them leaves training as it was."""

import pytest
import torch

import reference
from attnres_train.checkpoint.storage import Manifest
from attnres_train.training.callbacks import diagnose as diagnosing
from attnres_train.training.callbacks.diagnose import diagnose, gradient_norms
from ranks import run_ranks
from small import HYBRID, engine_for, metrics_of, own_rows, perturb, random_batch, rows_in, small_config, state_of


def diagnosed(config, batch, constant_gates=False):
    with engine_for(config) as engine:
        perturb(engine)
        for shard in engine.shards(with_copies=True) if constant_gates else ():
            if shard.name.endswith(("depth_query", "highway_gate", "mhc_projection")):
                shard.values.zero_()
            if shard.name.endswith(("highway_bias", "output_scale")):
                shard.values.fill_(shard.values[0].item())
        engine.runner.all_gather_params()
        engine.compute_gradients(own_rows(engine, batch))
        return state_of(engine), gradient_norms(engine), *diagnose(engine, own_rows(engine, batch))


@pytest.mark.parametrize(
    ("world", "overrides"),
    [(1, "residual.block_size=4"), (8, f"{HYBRID} parallel.pp=2 parallel.vpp=2 parallel.tp=2 parallel.ep=2")],
)
def test_the_figures_are_those_of_the_whole_batch(world, overrides):
    config = small_config(overrides)
    batch, names = random_batch(config), reference.read_names(config)
    state, norms, figures, largest_logit = run_ranks(world, diagnosed, config, batch)[0]

    w, gradients = reference.weights_in(state), reference.loss_and_gradients(state, batch, config)[1]
    seen = reference.forward(w, batch, config)
    squares = [sum(g.square().sum() for key, g in gradients.items() if key.startswith(name)) for name in names[:-1]]
    assert norms == pytest.approx([float(square) ** 0.5 for square in squares], rel=1e-4)
    assert figures["input_rms"] == pytest.approx([float(x.square().mean()) ** 0.5 for x in seen.reads], rel=1e-4)
    assert figures["output_rms"] == pytest.approx([float(x.square().mean()) ** 0.5 for x in seen.outputs], rel=1e-4)
    assert largest_logit == pytest.approx(max(x for heads in seen.largest_logits.values() for x in heads), rel=1e-4)
    for read, name in enumerate(names):
        weights = reference.depth_attention(seen.embedding, seen.outputs[:read], w, name, config)[1].flatten(1)
        assert figures["depth_weights"][read] == pytest.approx(weights.mean(1).tolist(), rel=1e-4)
        assert figures["entropy"][read] == pytest.approx(float(-(weights * weights.log()).sum(0).mean()), abs=1e-5)


@pytest.mark.parametrize(
    "scheme",
    [
        *(f"residual={name}" for name in ("prenorm", "denseformer", "mhc", "rezero", "layerscale", "highway")),
        "residual.block_size=4",
        "residual=full_static",
        "residual.block_size=2 residual.window=1 residual.query=none",
    ],
)
def test_the_mixing_matrix_rebuilds_every_read_when_the_gates_ignore_the_input(scheme):
    config = small_config(scheme)
    batch = random_batch(config)
    ((state, _, figures, _),) = run_ranks(1, diagnosed, config, batch, True)
    seen = reference.forward(reference.weights_in(state), batch, config)
    for read, (row, expected) in enumerate(zip(figures["mixing"], seen.reads, strict=True)):
        rebuilt = torch.stack([seen.embedding, *seen.outputs[:read]], -1) @ torch.tensor(row).double()
        assert (rebuilt - expected).norm() <= 1e-5 * expected.norm()
    assert (figures["depth_weights"] is None) == (config.residual.name not in ("block", "full"))


def forbid_diagnostics():
    diagnosing.diagnose = diagnosing.gradient_norms = None


def test_diagnostics_are_written_at_their_interval_and_do_not_change_training(train, tmp_path):
    layout = "parallel.pp=2 parallel.vpp=2 log.every=0 eval.every=0"
    train(2, f"{layout} diagnostics.every=4")
    train(2, f"{layout} diagnostics.every=0", "without", before=forbid_diagnostics)
    saved = [Manifest.read(tmp_path / name / "checkpoints" / "step_00000006") for name in ("run", "without")]
    assert saved[0].chunks == saved[1].chunks
    assert not (tmp_path / "without" / "diagnostics.jsonl").exists()

    rows = rows_in(tmp_path / "run" / "diagnostics.jsonl")
    assert [row["step"] for row in rows] == [4, 6]
    assert [len(weights) for weights in rows[-1]["depth_weights"]] == [1, 2, 2, 2, 3, 3, 3]
    assert [row["step"] for row in metrics_of(tmp_path / "run") if "max_attention_logit" in row] == [4, 6]
