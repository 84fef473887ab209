"""Kimi K3's parts and training methods: against the float64 reference, in every layout, and in `plan`."""

import json

import pytest
import torch

import reference
from attnres_parallel.runtime.errors import InputError
from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.model.moe import quantile
from attnres_train.model.moe.config import QUANTILE_BINS, MoEConfig
from attnres_train.schema.cost import part_costs
from attnres_train.study.ladder import narrowed
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from attnres_train.verify.compare import compare_with_one_process
from benchmarks import balancing
from ranks import run_ranks
from small import (
    HYBRID,
    K3,
    K3_METHODS,
    assert_close,
    engine_for,
    gradients_of,
    metrics_of,
    noise,
    perturb,
    random_batch,
    small_config,
    state_of,
)

LR = 0.1
# Each part by itself, beside GQA.
PARTS = [
    "model.activation=situ model.situ_beta=0.7 model.situ_linear_beta=null",
    "model.moe.latent_dim=16 model.moe.latent_norm=false model.moe.shared_experts=0",
    "model.moe.latent_dim=16 train.recompute=selective",
    "model.mla.output_gate=true model.mla.rope=true",
    "model.kda.full_rank_gate=true",
    "model.kda.decay_lower_bound=-2 data.separate_documents=true",
]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def steps_of(configs):
    """For each: the state, the gradients, and the state after the second of two updates."""
    found = []
    with join_job(configs) as job:
        for config in configs:
            engine = Engine(config, *job.begin(config))
            engine.initialise()
            perturb(engine)
            for number in range(2):
                before = state_of(engine)
                result = engine.compute_gradients(engine.own_rows(random_batch(config, number)))
                gradients = gradients_of(engine)
                engine.update(LR / 10 if number == 0 else LR, result.grad_norm, number)
            found.append((before, gradients, state_of(engine)))
    return found


@pytest.mark.parametrize(
    "cases",
    [
        [f"{K3} model.layers=2 model.mtp_layers=1 train.seq_len=19 train.recompute=full"],
        slow([f"{HYBRID} {part}" for part in PARTS]),
    ],
    ids=["together", "each"],
)
def test_the_parts_have_the_references_gradients(cases):
    configs = [small_config(f"train.micro_batch=4 {case}") for case in cases]
    for config, (before, gradients, _) in zip(configs, run_ranks(1, steps_of, configs)[0], strict=True):
        expected = reference.loss_and_gradients(before, random_batch(config, 1), config)[1]
        assert_close(gradients, expected, 5e-5)
        assert sum(cost.parameters for cost in part_costs(config)) == sum(map(torch.numel, expected.values()))


def test_the_two_methods_follow_their_equations_on_split_heads_and_tokens():
    methods = "model.moe.balancing=quantile optim.muon_per_head=true parallel.tp=2 train.global_batch=8"
    configs = [small_config(f"{model} {methods} model.layers=2 train.micro_batch=8") for model in (K3, "")]
    for config, (before, gradients, after) in zip(configs, run_ranks(2, steps_of, configs)[0], strict=True):
        expected = reference.updates(before, gradients, config.optim, LR, 2, config.model)
        changes = {name: after[f"weight/{name}"].double() - before[f"weight/{name}"] for name in expected}
        assert_close(changes, expected, 1e-3)
        by_head = [name for name in expected if name.endswith((".q", ".k", ".v", ".k_up", ".v_up"))]
        assert_close(*({name: side[name] for name in by_head} for side in (changes, expected)), 1e-5)

        weights = reference.weights_in(before)
        for name, scores in reference.forward(weights, random_batch(config, 1), config).scores.items():
            bias = weights[f"{name}.router_bias"]
            exact = reference.quantile_bias(scores, bias, config.model.moe.top_k)
            assert (after[f"buffer/{name}.router_bias"] - exact).norm() < 0.02 * (exact - bias).norm()


@pytest.mark.parametrize(("score", "experts", "top_k"), [("sigmoid", 896, 16), ("softmax", 128, 8), ("sigmoid", 3, 2)])
def test_the_histogram_finds_the_sorted_quantile_whatever_the_scores_size(score, experts, top_k):
    moe = MoEConfig(experts=experts, top_k=top_k, score=score)
    logits = noise("logits", (2000, experts)) + noise("offsets", (experts,))
    scores = logits.double().sigmoid() if score == "sigmoid" else logits.double().softmax(-1)
    bias = noise("bias", (experts,)) * scores.std().item() / 4
    histogram = torch.zeros(experts, QUANTILE_BINS, dtype=torch.int64)
    for part in logits.split(700):
        quantile.add_margins(histogram, part, bias, moe)
    found = bias - quantile.even_margins(histogram, moe)
    exact = reference.quantile_bias(scores, bias, top_k)
    assert (found - found.mean() - exact).norm() < 0.01 * (exact - bias).norm()


def test_logits_that_are_not_finite_stay_within_the_histogram():
    histogram = torch.zeros(4, QUANTILE_BINS, dtype=torch.int64)
    logits = torch.tensor([[torch.nan, 0, torch.inf, -torch.inf], [0, 1, 2, 3]])
    quantile.add_margins(histogram, logits, torch.tensor([9.0, 0, 0, -9]), MoEConfig(experts=4))
    assert histogram.sum(1).unique().tolist() == [2 * quantile._TOKEN]


def loads_by_rule(keys):
    configs = [load_config(f"{balancing.MODEL} {keys} {rule}".split()) for rule in balancing.RULES[:2]]
    with join_job(configs) as job:
        return [balancing.loads_until_even(job, config, 8) for config in configs]


def test_quantile_balancing_evens_a_skewed_router_long_before_the_fixed_step_does():
    keys = "model.vocab_size=1024 model.moe.experts=8 model.moe.top_k=2 train.global_batch=64 train.micro_batch=64"
    by_quantile, by_sign = run_ranks(1, loads_by_rule, keys)[0]
    assert by_quantile[0] == by_sign[0]
    assert balancing.is_even(by_quantile[-1])
    assert by_sign[-1][1] > 2


def failures_of(configs):
    with join_job(configs) as job:
        found = [compare_with_one_process(config, *job.begin(config)) for config in configs]
    return [str(comparison) for comparisons in found for comparison in comparisons if comparison.failures]


@pytest.mark.parametrize(
    ("world", "layouts"),
    [
        (
            4,
            [
                "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 parallel.ep=2 train.recompute=full",
                "parallel.cp=2 parallel.ep=4 train.recompute=selective model.mtp_layers=1 optim.mup_width=16",
            ],
        ),
        slow(4, ["parallel.cp=4 model.heads=2 data.separate_documents=true", "parallel.pp=2 parallel.vpp=2"]),
        slow(8, ["parallel.pp=2 parallel.tp=2 parallel.cp=2 parallel.ep=4 model.mtp_layers=1"]),
        slow(2, [f"parallel.engine=deepspeed parallel.zero={stage}" for stage in (1, 2, "3 train.recompute=full")]),
    ],
)
def test_layouts_equal_one_process(world, layouts):
    configs = [small_config(f"{K3} {K3_METHODS} train.micro_batch=2 {layout}") for layout in layouts]
    assert run_ranks(world, failures_of, configs)[0] == []


@pytest.mark.slow
def test_a_run_resumes_on_another_layout(train, tmp_path):
    keys = f"{K3} {K3_METHODS} train.steps=4 eval.batches=1"
    train(1, keys, name="unbroken")
    train(2, f"{keys} parallel.pp=2 train.stop_at=2")
    train(2, f"{keys} parallel.tp=2 parallel.ep=2")
    found, expected = ([row["loss"] for row in metrics_of(tmp_path / name)] for name in ("run", "unbroken"))
    assert found == pytest.approx(expected, rel=1e-5)


def widths_that_travel(config):
    with engine_for(config) as engine:
        collectives, widths = engine.model.backend.linear.collectives, set()
        exchange = collectives.all_to_all_beside

        def watched(tensors, *rest):
            widths.add(tensors[0].shape[1])
            return exchange(tensors, *rest)

        collectives.all_to_all_beside = watched
        engine.compute_gradients(engine.own_rows(random_batch(config)))
        return widths


def test_only_latent_rows_travel_to_the_experts_and_back():
    assert run_ranks(2, widths_that_travel, small_config(f"{K3} parallel.ep=2 train.micro_batch=2")) == [{16}] * 2


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("model=tiny_k3 train.fast_paths=[fused_experts]", "fused_experts, which does not work with model.activation"),
        ("model=tiny_k3 model.kda.decay_lower_bound=-6", "at least -5 and below 0"),
        ("model.moe.latent_dim=12", "model.moe.latent_dim=12 must be a multiple of 8"),
        ("model.moe.balancing=quantile model.moe.top_k=8", "needs an expert that a token leaves out"),
        ("model.moe.balancing=quantile model.moe.groups=2", "model.moe.top_groups=1 of 2"),
        ("model.moe.balancing=quantile model.moe.bias_rate=0.01", "bias_rate=0.01 would have no effect"),
        ("model.situ_beta=2", "Set model.activation=situ"),
        ("model.mla.output_gate=true", "Put mla into model.attention"),
        ("optim=adamw optim.muon_per_head=true", "Set optim=muon"),
    ],
)
def test_keys_that_cannot_work_are_refused_by_name(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        load_config(keys.split())


def test_k3_has_the_released_models_size_and_the_small_one_fits_a_node(capsys):
    assert main(["plan", "--json", "--world", "8", "experiment=k3_small"]) == 0
    assert all(stage["fits"] for stage in json.loads(capsys.readouterr().out)["stages"])
    config = load_config(["experiment=kimi_k3"])
    costs = part_costs(config)[:-1]  # the last part holds the layer for multi-token prediction
    assert sum(cost.parameters for cost in costs) + costs[0].tables == pytest.approx(2.78e12, rel=0.002)
    assert sum(cost.active for cost in costs) + costs[0].tables == pytest.approx(104e9, rel=0.005)
    assert [n + 1 for n in range(93) if config.model.kind(2 * n) == "mla"] == [*range(4, 93, 4), 93]
    assert narrowed(config, 256).model.moe.latent_dim == 128


@pytest.mark.slow
def test_the_search_finds_a_layout_in_which_k3_fits(capsys):
    words = "model=kimi_k3 residual.block_size=24 train.seq_len=8192 train.global_batch=2048 train.micro_batch=1"
    assert main(["plan", "--json", "--world", "2048", "--best", "1", *words.split()]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["fits"] and planned["parameters"] == pytest.approx(2.78e12, rel=0.001)
