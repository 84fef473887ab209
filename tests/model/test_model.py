"""One process against the float64 reference."""

import pytest
import torch
from torch import nn

import reference
from attnres_parallel.params.sharding import LogicalTensor, ParameterStore
from attnres_parallel.roles import Role
from attnres_train.schema.cost import part_costs
from ranks import run_ranks
from small import (
    HYBRID,
    OTHER_SCHEMES,
    assert_close,
    engine_for,
    gradients_of,
    perturb,
    random_batch,
    small_config,
    state_of,
)


def logits_and_gradients(config, batch, moved=True):
    with engine_for(config) as engine:
        if moved:
            perturb(engine)
        logits, head = [], engine.model.stages["0"].head
        head.register_forward_pre_hook(lambda _, inputs: logits.append(head.logits(inputs[0]).detach().float()))
        result = engine.compute_gradients(batch)
        by_sequence = [part.view(config.train.seq_len, -1, part.shape[-1]).transpose(0, 1) for part in logits]
        return state_of(engine), torch.cat(by_sequence), result, gradients_of(engine)


SCHEMES = [*(f"residual.block_size={size}" for size in (1, 2, 3, 4, 50)), "residual=full"]
MODELS = [
    "residual=prenorm",
    "model.tie_embeddings=true model.qk_norm=false",
    "model.moe.experts=0 model.kv_heads=4",
    "model.moe.dense_layers=0 model.moe.shared_experts=0 model.moe.top_k=3 model.kv_heads=1",
    "model.moe.shared_experts=2 model.moe.dense_layers=2 model.rope_base=50",
    "train.recompute=selective",
    "train.recompute=full",
    "data.separate_documents=true",
    "model.attention=[swa,gqa] model.swa.window=5",
    f"{HYBRID} train.seq_len=37",
    f"{HYBRID} train.seq_len=37 data.separate_documents=true model.mla.rope=true model.kda.conv_size=3",
    f"{HYBRID} model.attention=[kda] model.last_attention=mla train.recompute=full",
]
FUSED = "residual.kernels=triton train.seq_len=5 train.global_batch=2"


@pytest.mark.parametrize(
    "overrides",
    [
        *SCHEMES,
        *OTHER_SCHEMES,
        *MODELS,
        *(f"{FUSED} {scheme}" for scheme in SCHEMES),
        f"{FUSED} train.recompute=full residual.block_size=2 residual.window=1 residual.logit_scale=0.5",
    ],
)
def test_outputs_and_gradients_equal_the_reference(overrides):
    if "triton" in overrides and torch.cuda.is_available():
        overrides += " run.device=cuda train.dtype=float32"
    config = small_config(f"train.micro_batch=2 {overrides}")
    batch = random_batch(config)
    ((state, logits, result, gradients),) = run_ranks(1, logits_and_gradients, config, batch)

    loss, expected = reference.loss_and_gradients(state, batch, config)
    seen = reference.forward(reference.weights_in(state), batch, config)
    assert_close({"logits": logits.cpu()}, {"logits": seen.logits}, 1e-5)
    assert_close(gradients, expected, 5e-5)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    balance_loss = float(seen.aux_loss) * config.model.moe.balance_weight
    assert result.metrics.get("balance_loss", 0) == pytest.approx(balance_loss, rel=1e-6)
    # Only the first read, which has a single source, may have nothing to learn.
    idle = {name for name, gradient in expected.items() if not gradient.any() and ".experts." not in name}
    assert all(name.startswith("layers.0.attention.depth_") for name in idle)
    assert sum(cost.parameters for cost in part_costs(config)) == sum(map(torch.numel, expected.values()))


@pytest.mark.parametrize(
    "scheme", ["residual.block_size=4", "residual=full", "residual=denseformer", "residual=full_sigmoid"]
)
def test_a_fresh_model_equals_its_prenorm_twin(scheme):
    twins = [small_config(f"model.norm_eps=1e-12 {overrides}") for overrides in (scheme, "residual=prenorm")]
    batch = random_batch(twins[0])
    (_, logits, _, gradients), (_, twin_logits, _, twin_gradients) = (
        run_ranks(1, logits_and_gradients, config, batch, False)[0] for config in twins
    )
    assert_close({"logits": logits}, {"logits": twin_logits}, 1e-5)
    assert_close({name: gradients[name] for name in twin_gradients}, twin_gradients, 5e-5)
    assert any(gradients[name].any() for name in gradients.keys() - twin_gradients.keys())


def bfloat16_steps(config, batch):
    with engine_for(config) as engine:
        perturb(engine)
        before, result = state_of(engine), engine.compute_gradients(batch)
        gradients = gradients_of(engine)
        engine.update(1e-5, result.grad_norm, 0)
        dtypes = {parameter.dtype for parameter in engine.model.stages.parameters()}
        return (
            before,
            gradients,
            state_of(engine),
            dtypes,
            {buffer.gradients.dtype for buffer in engine.optimizer_shards},
        )


def test_bfloat16_keeps_master_weights_and_gradients_in_float32():
    # Every expert is chosen, so that rounding cannot change the routing.
    config = small_config("train.dtype=bfloat16 model.moe.experts=2 model.moe.balance_weight=0")
    batch = random_batch(config)
    ((before, gradients, after, dtypes, gradient_dtypes),) = run_ranks(1, bfloat16_steps, config, batch)
    assert (dtypes, gradient_dtypes) == ({torch.bfloat16}, {torch.float32})

    rounded = {name: tensor.bfloat16() for name, tensor in before.items()}
    # bf16 has 8 bits, 0.4% a value, and a gradient passes through dozens of roundings.
    assert_close(gradients, reference.loss_and_gradients(rounded, batch, config)[1], 0.1)
    # A sum of four microbatches needs more bits than bf16 has, and so does a step of 1e-5 on a gain.
    assert not torch.equal(gradients["head"], gradients["head"].bfloat16().float())
    step = after["weight/output.norm"] - before["weight/output.norm"]
    assert step.abs().tolist() == pytest.approx([1e-5] * len(step), rel=0.05)


def declare_badly(config):
    with engine_for(config) as engine:
        store, module = ParameterStore(engine.groups, torch.float32), nn.Module()
        module.known = store.declare([LogicalTensor("known", (4,), torch.zeros_like)], Role.SMALL, stage=0)
        store.check_complete(module)
        module.stray = nn.Parameter(torch.zeros(4))
        with pytest.raises(ValueError, match="stray has not declared"):
            store.check_complete(module)
        with pytest.raises(ValueError, match="known is declared twice"):
            store.declare([LogicalTensor("known", (4,), torch.zeros_like)], Role.SMALL, stage=1)


def test_a_parameter_must_declare_its_sharding_once():
    run_ranks(1, declare_badly, small_config())
