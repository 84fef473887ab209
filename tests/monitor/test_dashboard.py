"""The figures that explain a run, and the warnings that follow from them."""

import json
import math
import os
import re
import struct
import textwrap
import time
from functools import partial
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import reference
from attnres_train.commands.main import main
from attnres_train.data.samples import Samples
from attnres_train.model.objective import Objective
from attnres_train.monitor.alerts import Alerts, RankTimes
from attnres_train.training import engine
from attnres_train.training.callbacks import layers
from attnres_train.training.callbacks.layers import LayerProbe, layer_of
from ranks import run_ranks
from small import engine_for, gradients_of, metrics_of, random_batch, rows_in, small_config, state_of


def probed_step(config, largest_whole_span):
    layers.LARGEST_WHOLE_SPAN = largest_whole_span
    with engine_for(config) as own:
        before, probe = state_of(own), LayerProbe(own)
        result = own.compute_gradients(own.own_rows(random_batch(config)))
        gradients = gradients_of(own)
        with probe.around_update():
            own.update(0.01, result.grad_norm, 0)
        return before, gradients, state_of(own), probe.squares(), probe.by_hooks()


def norms_by_layer(tensors):
    squares = {}
    for name, tensor in tensors.items():
        squares[layer_of(name)] = squares.get(layer_of(name), 0) + tensor.double().square().sum().item()
    return {layer: math.sqrt(square) for layer, square in squares.items()}


@pytest.mark.parametrize(
    ("world", "overrides", "span", "tolerance"),
    [
        (4, "parallel.pp=2 parallel.tp=2 parallel.ep=2 model.tie_embeddings=true model.mtp_layers=1", 2**20, 1e-5),
        (4, "parallel.cp=2 parallel.ep=2", 2**20, 1e-5),
        (1, "model.hidden=128", 1000, 0.1),  # the update's norm is sampled
    ],
)
def test_the_figures_by_layer_are_those_of_the_whole_tensors(world, overrides, span, tolerance):
    config = small_config(overrides)
    ranks = run_ranks(world, probed_step, config, span)
    before, gradients, after = ranks[0][:3]
    found = layers.joined([each[3] for each in ranks], [each[4] for each in ranks])
    weights = {name: after[f"weight/{name}"] for name in gradients}
    assert found["grad_norm"] == pytest.approx(norms_by_layer(gradients), rel=1e-5)
    assert found["weight_norm"] == pytest.approx(norms_by_layer(weights), rel=1e-5)
    changes = {name: weight - before[f"weight/{name}"] for name, weight in weights.items()}
    assert found["update_norm"] == pytest.approx(norms_by_layer(changes), rel=tolerance)

    moe = config.model.moe
    counts = reference.forward(reference.weights_in(before), random_batch(config), config).counts
    for name, count in counts.items():
        layer, bias = layer_of(name), after[f"buffer/{name}_bias"]
        loads = count / count.double().mean()
        assert (found["load_min"][layer], found["load_max"][layer]) == pytest.approx(
            (loads.min().item(), loads.max().item())
        )
        assert found["bias_spread"][layer] == pytest.approx((bias.max() - bias.min()).item())
        assert 0.8 * math.log(moe.experts) < found["router_entropy"][layer] < math.log(moe.experts)
    assert counts


def scalars_in(folder):
    """An event file is a row of records: a length, its checksum, a protocol buffer and its checksum."""
    scalars = {}
    for path in folder.iterdir():
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    return scalars


def test_a_row_sums_up_the_steps_since_the_last(train, corpus, tmp_path):
    assert main(["prepare", struct.__file__, os.__file__, "--out", str(tmp_path / "other"), "--workers", "1"]) == 0
    keys = (
        f"model.layers=2 eval.every=0 data.paths=[] data.sources={{a:{corpus},b:{tmp_path}/other}} data.weights=[3,1]"
    )
    train(1, keys, "each")
    train(4, f"{keys} parallel.pp=2 log.every=3 checkpoint.every=3 log.tensorboard=true")
    each, (_, _, last) = metrics_of(tmp_path / "each"), metrics_of(tmp_path / "run")
    assert last["train/mean_loss"] == pytest.approx(sum(row["loss"] for row in each[3:]) / 3, rel=1e-5)
    tokens = {name: last[f"data/tokens/{name}"] - each[2][f"data/tokens/{name}"] for name in "ab"}
    nats = sum(last[f"data/loss/{name}"] * count for name, count in tokens.items())
    assert sum(tokens.values()) == 3 * 64 and nats / (3 * 64) == pytest.approx(last["train/mean_loss"])
    assert last["data/epochs/a"] == pytest.approx(
        last["data/tokens/a"] / (0.99 * Path(textwrap.__file__).stat().st_size), rel=0.01
    )
    assert min(last[f"perf/{part}_seconds"] for part in ("data", "compute", "links", "update", "save")) > 0

    scalars = scalars_in(tmp_path / "run" / "tensorboard")
    by_layer = rows_in(tmp_path / "run" / "layers.jsonl")[-1]
    assert {name for step, name in scalars if step == 6 and not name.startswith(("depth/", "moe/"))} == last.keys()
    assert scalars[6, "loss"] == pytest.approx(last["loss"])
    assert scalars[6, "depth/grad_norm/layer_01"] == pytest.approx(by_layer["grad_norm"]["layer_01"])


def slow_down(owner, method, rank):
    original = getattr(owner, method)
    if os.environ["RANK"] == str(rank):
        setattr(owner, method, lambda *arguments: (time.sleep(0.15), original(*arguments))[1])


@pytest.mark.parametrize(
    ("slow", "warning"),
    [((Objective, "__call__", 1), "rank 1 on .* is a straggler"), ((Samples, "read", 1), "loader of rank 1 ")],
)
def test_a_slow_rank_is_named(train, tmp_path, slow, warning):
    outcome = train(2, "model.layers=1 eval.every=0 diagnostics.every=0", before=partial(slow_down, *slow))
    assert len(re.findall(warning, outcome.stdout)) == 1
    assert metrics_of(tmp_path / "run")[-1]["perf/slowest_rank"] == 1


def favour_two_experts_in_layer_2():
    initialise = engine.Engine.initialise

    def biased(own):
        initialise(own)
        for shard in own.model.buffer_shards():
            shard.values[:2] += shard.name.startswith("buffer/layers.2.")

    engine.Engine.initialise = biased


def test_a_collapsed_router_and_a_source_that_repeats_are_named_once(train):
    keys = "parallel.pp=2 train.global_batch=240 train.micro_batch=120 eval.every=0 diagnostics.every=0"
    output = train(2, keys, before=favour_two_experts_in_layer_2).stdout
    assert (
        output.count("has collapsed") == output.count("the router has collapsed in layer_02: up to 6 of 8 experts") == 1
    )
    assert output.count("the source text is about to repeat") == 1


def warnings_of(check):
    texts = []
    check(Alerts(lambda _, text: texts.append(text)))
    return texts


def test_the_depth_warning_tells_recorded_runs_that_beat_prenorm_from_one_that_lost():
    def warnings(weights, keys=""):
        config = small_config(f"optim.lr=0.008 {keys}")
        return warnings_of(partial(Alerts.check_depth, step=1, weights=weights, config=config))

    runs = json.loads((Path(__file__).parents[1] / "fixtures" / "depth_weights.json").read_text())
    (text,) = warnings(runs.pop("fast-queries"), "residual.query_lr_multiplier=1")
    assert "to the embedding" in text and "Try residual.query_lr_multiplier=0.2." in text
    assert len(runs) == 9
    for name, weights in runs.items():
        assert not warnings(weights) and not warnings(weights, "residual.query_lr_multiplier=0.25"), name
    assert len(warnings([[0.94, 0.03, 0.03]] * 9)) == 2  # the default rate is no guarantee


def test_queries_that_learn_far_too_fast_raise_the_depth_warning(train):
    keys = "model.layers=6 model.moe.experts=0 residual.block_size=2 eval.every=0 diagnostics.every=3"
    assert "collapsed onto" not in train(1, keys, "calm").stdout
    assert "Try residual.query_lr_multiplier=60." in train(1, f"{keys} residual.query_lr_multiplier=300").stdout


def test_uneven_stages_and_one_slow_row_are_no_stragglers():
    def check(alerts):
        for step, slow in enumerate([1, 1, 1, 3, 3, 1, 3]):
            times = [(0, slow), (0, 1), (1, 2), (1, 2)]
            alerts.check_ranks(step, [RankTimes("host", stage, 3, 0, compute) for stage, compute in times])

    assert not warnings_of(check)


def test_a_rank_that_alone_does_its_work_is_no_straggler():
    def check(alerts):
        for step in range(5):
            alerts.check_ranks(step, [RankTimes("host", stage, 9, 0, 1 + 7 * stage) for stage in range(2)])

    assert not warnings_of(check)


def test_advice_can_be_pasted():
    config = small_config()
    (text,) = warnings_of(lambda alerts: alerts.check_routers(1, {"layer_01": 6}, config, 4096))
    advised = small_config(" ".join(re.findall(r"model\.\S+=[\d.e-]*\d", text))).model.moe
    assert advised.bias_rate > config.model.moe.bias_rate and advised.balance_weight > config.model.moe.balance_weight
