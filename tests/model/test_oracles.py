"""Against other people's implementations of the same mathematics."""

import inspect

import pytest
import torch

import reference
from attnres_train.kernels import attention, delta_rule, plain
from attnres_train.kernels.documents import Documents
from ranks import run_ranks
from small import assert_close, engine_for, noise, perturb, random_batch, small_config, state_of


def state_and_logits(config, batch):
    with engine_for(config) as engine:
        perturb(engine)
        logits = []
        engine.model.stage(0).head.register_forward_pre_hook(lambda head, inputs: logits.append(head.logits(inputs[0])))
        engine.evaluate(batch)
        return state_of(engine), logits[0].view(config.train.seq_len, len(batch.tokens), -1).transpose(0, 1)


def as_kimi_linear(w, model):
    """Our weights under the names of `transformers`."""
    weights = {"model.embed_tokens": w["embedding"], "model.norm": w["output.norm"], "lm_head": w["head"]}
    others = {}
    for layer in range(model.layers):
        a, m = (
            {k.split(".", 3)[3]: v for k, v in w.items() if k.startswith(f"layers.{layer}.{part}.")}
            for part in ("attention", "mlp")
        )
        at, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        weights |= {
            f"model.layers.{layer}.input_layernorm": a["norm"],
            f"model.layers.{layer}.post_attention_layernorm": m["norm"],
        }
        weights |= {f"{at}.q_proj": a["q"], f"{at}.o_proj": a["out"]}
        if "kv_down" in a:
            by_head = [a[part].unflatten(0, (model.heads, -1)) for part in ("k_up", "v_up")]
            weights[f"{at}.kv_a_proj_with_mqa"] = torch.cat([a["kv_down"], a["k_shared"]])
            weights |= {f"{at}.kv_a_layernorm": a["kv_norm"], f"{at}.kv_b_proj": torch.cat(by_head, 1).flatten(0, 1)}
        else:
            renamed = {"k_proj": "k", "v_proj": "v", "b_proj": "beta", "o_norm": "out_norm", "g_a_proj": "gate_down"}
            renamed |= {"g_b_proj": "gate_up", "forget_gate.f_a_proj": "decay_down", "forget_gate.f_b_proj": "decay_up"}
            weights |= {f"{at}.{theirs}": a[ours] for theirs, ours in renamed.items()}
            weights[f"{at}.conv1d"] = torch.cat([a[f"{part}_conv"] for part in "qkv"]).unsqueeze(1)
            others[f"{at}.forget_gate.dt_bias"] = a["decay_bias"]
            others[f"{at}.forget_gate.A_log"] = a["decay_log_rate"].view(1, 1, -1, 1)
        if "router" in m:
            gate, up, down = (torch.stack([m[f"experts.{e}.{p}"] for e in range(8)]) for p in ("gate", "up", "down"))
            others |= {f"{mlp}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{mlp}.experts.down_proj": down}
            others |= {f"{mlp}.gate.weight": m["router"], f"{mlp}.gate.e_score_correction_bias": m["router_bias"]}
            weights |= {f"{mlp}.shared_experts.{part}_proj": m[f"shared.{part}"] for part in ("gate", "up", "down")}
        else:
            weights |= {f"{mlp}.{part}_proj": m[part] for part in ("gate", "up", "down")}
    return {f"{name}.weight": tensor for name, tensor in weights.items()} | others


def test_the_prenorm_hybrid_gives_the_logits_of_kimi_linear_in_transformers():
    from transformers import KimiLinearConfig, KimiLinearForCausalLM

    config = small_config("model=tiny_hybrid model.layers=5 residual=prenorm train.seq_len=70 train.micro_batch=4")
    model, batch = config.model, random_batch(config)
    ((state, logits),) = run_ranks(1, state_and_logits, config, batch)

    theirs = KimiLinearForCausalLM(
        KimiLinearConfig(
            vocab_size=264,
            hidden_size=32,
            intermediate_size=56,
            moe_intermediate_size=24,
            num_hidden_layers=5,
            num_attention_heads=4,
            num_key_value_heads=4,
            routed_scaling_factor=2.5,
            kv_lora_rank=48,
            qk_rope_head_dim=16,
            qk_nope_head_dim=10,
            v_head_dim=10,
            num_local_experts=8,
            num_experts_per_tok=2,
            linear_head_dim=10,
            linear_num_heads=4,
            layer_types=["linear_attention"] * 3 + ["full_attention"] * 2,
            rms_norm_eps=model.norm_eps,
            pad_token_id=None,
            bos_token_id=None,
            eos_token_id=None,
        )
    )
    theirs.load_state_dict(as_kimi_linear(reference.weights_in(state), model))
    with torch.no_grad():
        expected = theirs.eval()(batch.tokens, use_cache=False).logits
    assert expected.std() > 0.3
    assert (logits - expected).abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_the_two_phases_equal_the_naive_read_of_fla():
    from fla.ops.attnres.naive import naive_attnres

    *blocks, partial, update = noise("sources", (5, 7, 24))
    query, key_gain, gain = noise("vectors", (3, 24))
    expected = naive_attnres(query, [*blocks, partial + update], key_gain, gain, rms_eps=1e-5)
    (mix,), (lse,), _ = plain.read_blocks((query * key_gain).unsqueeze(0), blocks, 1e-5)
    found, _ = plain.merge_and_norm(mix, lse, query * key_gain, gain, update, partial, 1e-5)
    assert_close({"read": found}, {"read": expected}, 1e-5)


def scan_inputs(positions, shift=0.0):
    shapes = dict.fromkeys(["q", "k", "v", "decay"], (2, positions, 3, 5)) | {"beta": (2, positions, 3)}
    inputs = {name: noise(name, shape) for name, shape in (shapes | {"log_rate": (3,), "bias": (15,)}).items()}
    return inputs | {"beta": inputs["beta"].sigmoid(), "bias": inputs["bias"] + shift}


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(("positions", "shift"), [(1, -3), (16, -3), (53, -3), (53, -30), (35, 30)])
def test_chunked_kda_equals_the_recurrence(positions, shift, separate):
    """Shifts of -30 and 30 give no decay, and one that underflows within a chunk."""
    starts = noise("starts", (2, positions)) > 1.2
    starts[0, 16:17] = starts[1, 15:16] = True  # at a chunk's edges
    documents = Documents.starting_at(starts, torch.device("cpu")) if separate else None

    def recurrence(q, k, v, decay, beta, log_rate, bias):
        log_decay = -log_rate.exp()[:, None] * (decay + bias.view(3, 5)).exp().log1p()
        return reference.delta_rule(q, k, v, log_decay, beta, starts.cumsum(1) * separate)

    results = []
    for function in (lambda *inputs: delta_rule.scan(*inputs, documents), recurrence):
        inputs = {name: tensor.double().requires_grad_() for name, tensor in scan_inputs(positions, shift).items()}
        output = function(*inputs.values())
        gradients = torch.autograd.grad(output, list(inputs.values()), noise("out", output.shape).double())
        results.append({"output": output} | dict(zip(inputs, gradients, strict=True)))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)
    assert_close(
        {"float32": delta_rule.scan(*scan_inputs(positions, shift).values(), documents)}, {"float32": output}, 1e-5
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("separate", [False, True])
def test_calls_into_fla_pass_its_own_checks(monkeypatch, separate):
    """Only as far as its launches, which need a GPU. `make gpu-check` compares the results."""
    from fla.modules.causal_conv1d import ops
    from fla.ops.kda import chunk

    seen = {}

    def record(function):
        def apply(*arguments):
            seen.update(inspect.signature(function.forward).bind(None, *arguments).arguments)
            return torch.zeros_like(arguments[0]), None

        monkeypatch.setattr(function, "apply", apply)

    record(chunk.ChunkKDAFunction)
    record(ops.CausalConv1dFunction)
    documents = Documents.starting_at(torch.arange(18).view(2, 9) == 4, torch.device("cpu")) if separate else None
    inputs = scan_inputs(9)
    assert delta_rule._fla_scan(*inputs.values(), documents).shape == (2, 9, 3, 5)
    assert seen["A_log"] is inputs["log_rate"] and seen["dt_bias"] is inputs["bias"]
    assert not seen["safe_gate"] and seen["lower_bound"] is None
    delta_rule.choose_delta_rule(torch.device("cuda"), torch.bfloat16, -5.0).scan(*inputs.values(), documents)
    assert seen["safe_gate"] and seen["lower_bound"] == -5
    assert seen["use_gate_in_kernel"] and seen["use_qk_l2norm_in_kernel"] and not seen["use_beta_sigmoid_in_kernel"]
    assert delta_rule._fla_convolve(inputs["q"].flatten(2), torch.zeros(15, 4), documents).shape == (2, 9, 15)
    assert seen["activation"] == "silu"
    assert (seen["cu_seqlens"].tolist() == [0, 4, 9, 18]) if separate else (seen["cu_seqlens"] is None)


def test_the_call_into_packed_flash_attention_has_the_right_shapes():
    """On the meta device, since its kernel needs a GPU."""
    q, k, v = (torch.empty(10, 2, *shape, dtype=torch.bfloat16, device="meta") for shape in [(4, 24), (2, 24), (2, 16)])
    bounds = torch.empty(4, dtype=torch.int32, device="meta")
    assert attention.attend_packed(q, k, v, bounds, 9).shape == (10, 2, 4, 16)


def test_the_largest_logit_is_found_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "_SCORE_ELEMENTS", 500)
    q, k, starts = noise("q", (19, 2, 4, 6)), noise("k", (19, 2, 4, 6)), noise("starts", (2, 19)) > 1
    expected, heads = [], [list(part.permute(2, 1, 0, 3)) for part in (q, k, k)]
    reference.softmax_heads(*heads, starts.cumsum(1), expected)
    found = attention.largest_logits(q, k, Documents.starting_at(starts, torch.device("cpu")))
    assert found.tolist() == pytest.approx(expected, rel=1e-6)
