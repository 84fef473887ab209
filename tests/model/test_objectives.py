"""Multi-token prediction and the z-losses: against the float64 reference, under layouts, and in a whole run."""

import json

import pytest

import reference
from attnres_train.model import architecture
from ranks import run_command, run_ranks
from small import HYBRID, assert_close, metrics_of, random_batch, small_config, step_of
from turns import slow

ALL = "model.mtp_layers=2 model.z_loss=0.01 model.moe.z_loss=0.02 model.layers=2 train.micro_batch=2"


def step_in_chunks(config, batch):
    architecture.FEWEST_CHUNK_LOGITS = 1
    return step_of(config, batch)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "train.fast_paths=[]"),
        (1, f"{HYBRID} model.layers=3 data.separate_documents=true model.tie_embeddings=true"),
        (4, "parallel.pp=2 parallel.vpp=2 parallel.ep=2 train.recompute=full"),
        *slow(
            (4, "parallel.tp=2 parallel.cp=2 parallel.ep=2 data.separate_documents=true train.recompute=selective"),
            (4, "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 model.tie_embeddings=true"),
            (2, "parallel.pp=2 model.tie_embeddings=true residual=prenorm"),
            (2, "parallel.engine=deepspeed parallel.zero=3"),
        ),
    ],
)
def test_each_term_and_all_gradients_equal_the_reference(world, overrides):
    if "deepspeed" in overrides:
        pytest.importorskip("deepspeed")
    config = small_config(f"{ALL} {overrides}")
    batch = random_batch(config, scored=[16, 3, 0, 9])
    state, result, gradients = run_ranks(world, step_in_chunks, config, batch)[0]
    losses, expected = reference.losses_and_gradients(state, batch, config)
    assert {name: (result.metrics | {"loss": result.loss})[name] for name in losses} == pytest.approx(losses, rel=1e-6)
    assert_close(gradients, expected, 5e-5)


def test_a_run_logs_them_apart_and_its_model_is_used_without_them(train, train_words, tmp_path):
    keys = f"{ALL} parallel.pp=2 train.steps=3"
    train(2, keys)
    train(1, "model.layers=2 train.micro_batch=2 train.steps=1", "plain")
    rows, (plain,) = metrics_of(tmp_path / "run"), metrics_of(tmp_path / "plain")
    assert rows[0]["loss"] == pytest.approx(plain["loss"], rel=1e-6)
    assert all(row[name] > 0 for row in rows for name in ("mtp_loss", "z_loss", "router_z_loss"))
    assert not plain.keys() & {"mtp_loss", "z_loss", "router_z_loss"}
    assert rows[0]["flops"] > 1.5 * plain["flops"]

    scores = json.loads(run_command(1, "eval", tmp_path / "run", "--json")[0].stdout)
    assert scores["loss"] == pytest.approx(rows[-1]["val_loss"], rel=1e-5)
    assert run_command(1, "export", tmp_path / "run", "--out", tmp_path / "export")[0].code == 0
    assert "This layout equals one process." in run_command(2, "verify", *train_words(keys)[1:])[0].stdout
    train(1, f"model.layers=2 train.steps=1 checkpoint.init_from={tmp_path / 'run'}", "without")
    train(1, f"{ALL} train.steps=1 checkpoint.init_from={tmp_path / 'plain'}", "with")
