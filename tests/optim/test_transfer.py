"""muP: the scales of each tensor against their table, a coordinate check, and layouts."""

import pytest

from attnres_train.loading import load_config
from attnres_train.training.job import join_job
from attnres_train.verify.compare import compare_with_one_process
from attnres_train.verify.one_process import gradient_shards
from benchmarks.transfer import PARAMETRISATIONS, coordinate_changes, shape
from ranks import run_ranks
from small import HYBRID, K3, assert_close, engine_for, noise, small_config, state_of

MUP = "optim.mup_width=8 optim.mup_layers=1"


def first_weights_and_update(keys):
    """From the same made-up gradients, so that only the rates can differ."""
    with engine_for(small_config(f"{keys} model.mtp_layers=1 optim.weight_decay=0")) as engine:
        before = state_of(engine)
        for shard in gradient_shards(engine):
            shard.values.copy_(noise(shard.name, shard.full_shape))
        engine.update(1.0, 0.0, 0)
        return before, {name: after - before[name] for name, after in state_of(engine).items()}


@pytest.mark.parametrize(("optimizer", "power"), [("muon", 0.5), ("adamw", 1)])
def test_each_tensor_gets_the_scales_of_the_manuals_table(optimizer, power):
    (plain, plain_update), (scaled, update) = (
        run_ranks(1, first_weights_and_update, f"optim={optimizer} {keys}")[0] for keys in ("", MUP)
    )
    expected = {  # the width is 32, and there are three layers
        "embedding": (1, 1),
        "head": (1, 1),
        "output.norm": (1 / 4, 1 / 4),
        "mtp.0.norm": (1 / 4, 1 / 4),
        "output.depth_query": (1, 1 / 4),
        "output.depth_key_norm": (1, 1),
        "layers.1.mlp.norm": (1, 1),
        "layers.1.mlp.router": (1 / 2, 1 / 4),
        "layers.0.attention.k": (1 / 2, (1 / 4) ** power),
        "layers.0.attention.out": ((8 / 40) ** 0.5 / 3, (8 / 40) ** power / 3),
        "layers.0.mlp.down": ((8 / 56) ** 0.5 / 3, (8 / 56) ** power / 3),
        "layers.1.mlp.experts.2.down": ((8 / 24) ** 0.5 / 3, (8 / 24) ** power / 3),
        "layers.1.mlp.shared.down": ((8 / 24) ** 0.5 / 3, (8 / 24) ** power / 3),
    }
    for name, (initial, rate) in expected.items():
        key = f"weight/{name}"
        assert_close({key: scaled[key]}, {key: initial * plain[key]}, 1e-6)
        assert_close({key: update[key]}, {key: rate * plain_update[key]}, 1e-5)


def growth_of_the_coordinates(keys, larger):
    configs = [
        load_config(f"{shape(*size)} train.seq_len=16 train.micro_batch=16 run.device=cpu {keys}".split())
        for size in ((32, 2), larger)
    ]
    with join_job(configs) as job:
        small, large = (coordinate_changes(job, config) for config in configs)
    return [large[name] / small[name] for name in small]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("larger", [(256, 2), (32, 16)], ids=["wider", "deeper"])
def test_updates_keep_their_size_with_mup_and_grow_without_it(optimizer, larger):
    with_mup, without = (
        run_ranks(1, growth_of_the_coordinates, f"optim={optimizer} {keys}", larger)[0]
        for keys in PARAMETRISATIONS.values()
    )
    # What is random in a change shrinks with the root of the size, so it may fall by that much and a little more.
    assert all(1 / 4 < growth < 1.5 for growth in with_mup) and max(without) > 8


def test_k3s_latent_experts_and_per_head_muon_get_their_scales():
    (plain, plain_update), (scaled, update) = (
        run_ranks(1, first_weights_and_update, f"{K3} optim.muon_per_head=true {keys}")[0] for keys in ("", MUP)
    )
    expected = {
        "layers.0.attention.q": (1 / 2, 1 / 4),
        "layers.0.attention.gate": (1 / 2, 1 / 2),
        "layers.1.attention.k_up": ((8 / 12) ** 0.5, 8 / 12),
        "layers.1.mlp.experts.2.up": (0.5**0.5, 0.5**0.5),
        "layers.1.mlp.experts.2.down": ((8 / 24) ** 0.5, (8 / 24) ** 0.5),  # a norm follows, and not the residual path
        "layers.1.mlp.latent_up": (0.5**0.5 / 3, 0.5**0.5 / 3),
    }
    for name, (initial, rate) in expected.items():
        key = f"weight/{name}"
        assert_close({key: scaled[key]}, {key: initial * plain[key]}, 1e-6)
        assert_close({key: update[key]}, {key: rate * plain_update[key]}, 1e-5)


def failures_against_one_process(config):
    with join_job([config]) as job:
        return [name for found in compare_with_one_process(config, *job.begin(config)) for name in found.failures]


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (4, f"{HYBRID} parallel.pp=2 parallel.ep=2 model.tie_embeddings=true"),
        pytest.param(2, "parallel.engine=deepspeed parallel.zero=3", marks=pytest.mark.slow),
    ],
)
def test_layouts_equal_one_process(world, layout):
    config = small_config(f"optim.mup_width=16 optim.mup_layers=2 {layout}")
    assert run_ranks(world, failures_against_one_process, config)[0] == []
