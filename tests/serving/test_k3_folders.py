"""Kimi K3 on its way in and out. mlx-lm's own code for K3 judges the forward pass in both directions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from attnres_parallel.runtime.errors import InputError
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.mxfp4 import decode_mxfp4
from attnres_train.huggingface.opened import open_model
from attnres_train.inference.decoder import Decoder
from attnres_train.inference.launch import join_ranks
from attnres_train.inference.model import Model
from attnres_train.loading import load_config
from attnres_train.serving.advice import engine_refusals, route_for
from attnres_train.serving.route import Served
from exported import changed, export, in_one_rank, settings_in, tensors_in
from ranks import run_command
from served import BASE, assert_decodes, error_of, train_and_decode
from small import K3, metrics_of, noise, small_config

mx = pytest.importorskip("mlx.core", reason="MLX has no build for this platform")

from mlx import nn  # noqa: E402
from mlx.utils import tree_map  # noqa: E402
from mlx_lm.models import kimi_k3  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from mlx_lm.utils import load_model, save_config, save_model  # noqa: E402

mx.disable_compile()  # which on a CPU takes a minute in the C++ compiler

# MXFP4 needs rows of a multiple of 32, and llama.cpp is exact only with this epsilon.
KEYS = f"{BASE} model.moe.latent_dim=32 model.moe.expert_hidden=32 model.norm_eps=1e-6 residual.block_size=4"
RELEASED = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 93,
    "num_attention_heads": 96,
    "intermediate_size": 33792,
    "attn_res_block_size": 12,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072,
    "first_k_dense_replace": 1,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "num_nextn_predict_layers": 1,
}
SMALL_SIZES = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 5, "num_attention_heads": 2}
SMALL_SIZES |= {"intermediate_size": 40, "attn_res_block_size": 2, "q_lora_rank": 20, "kv_lora_rank": 12}
SMALL_SIZES |= {"qk_nope_head_dim": 16, "v_head_dim": 16, "qk_rope_head_dim": 6, "num_experts": 6}
SMALL_SIZES |= {"num_experts_per_token": 2, "moe_intermediate_size": 32, "routed_expert_hidden_size": 32}
TOKENS = torch.randint(256, (2, 19), generator=torch.Generator().manual_seed(0))


def k3_settings(**sizes):
    """As the released config.json has them."""
    text = RELEASED | sizes | {"model_type": "kimi_linear", "hidden_act": "situ"}
    layers = range(1, text["num_hidden_layers"] + 1)
    mla = [layer for layer in layers if layer % 4 == 0 or layer == layers[-1]]
    text["linear_attn_config"] = {
        "kda_layers": [layer for layer in layers if layer not in mla],
        "full_attn_layers": mla,
        "num_heads": text["num_attention_heads"],
        "head_dim": text["v_head_dim"],
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
        "gate_lower_bound": -5.0,
    }
    wrapper = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
    return wrapper | {"text_config": text, "vision_config": {"hidden_size": 1024}}


def logits_by_mlx(folder, tokens):
    model, _ = load_model(folder, trust_remote_code=True)
    return torch.from_numpy(np.array(model(mx.array(tokens.numpy()))))


def our_logits(folder):
    """Inside a rank."""
    opened = open_model(str(folder))
    config = changed(opened.config, "run.device=cpu")
    with join_ranks(config, None) as groups:
        model, _ = Model.load(opened, config, groups)
        sequences, positions = torch.where(TOKENS >= 0)
        hidden = Decoder(model, TOKENS.tolist()).read_prompts(64, positions, sequences)
        return model.logits(hidden).view(*TOKENS.shape, -1)


def trained_with(keys, folder):
    (results,) = in_one_rank(train_and_decode, [(changed(small_config(K3), f"{KEYS} {keys}"), folder / "run")])
    return SimpleNamespace(run=folder / "run", **results)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trained_with("model.mtp_layers=1", tmp_path_factory.mktemp("k3"))


@pytest.fixture(scope="module")
def released(trained, tmp_path_factory):
    """The trained model as Kimi releases one: wrapped, prefixed and padded. MLX quantizes its experts."""
    folder = tmp_path_factory.mktemp("released")
    assert export(trained.run, folder / "plain", "--for", "mlx", "--dtype", "float32") == 0
    tensors = {"vision_tower.patch_embed.proj.weight": torch.ones(3), "mm_projector.proj.0.weight": torch.ones(3)}
    for name, tensor in tensors_in(folder / "plain").items():
        key = f"language_model.{name}"
        if ".experts." in name:
            packed, scales = mx.quantize(mx.array(tensor.numpy()), group_size=32, bits=4, mode="mxfp4")
            tensors[f"{key}_packed"] = torch.from_numpy(np.array(packed.view(mx.uint8)))
            tensors[f"{key}_scale"] = torch.from_numpy(np.array(scales))
        else:
            tensors[key] = torch.cat([tensor.flatten(), torch.zeros(124)]) if name.endswith("A_log") else tensor
    out = shutil.copytree(folder / "plain", folder / "k3", ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, out / "model.safetensors")
    quantized = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    text = settings_in(folder / "plain") | {"model_type": "kimi_linear", "quantization_config": quantized}
    (out / "config.json").write_text(json.dumps(k3_settings() | {"text_config": text}))
    return out


def made_by_mlx(folder, quantized):
    """mlx-lm draws the model and saves it, in its own fused tensors."""
    mx.random.seed(0)
    settings = k3_settings(**SMALL_SIZES)
    model = kimi_k3.Model(kimi_k3.ModelArgs.from_dict(settings))
    model.update(tree_map(lambda weight: weight + 0.1 * mx.random.normal(weight.shape), model.parameters()))
    if quantized:
        settings["quantization"] = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        nn.quantize(
            model,
            **settings["quantization"],
            class_predicate=lambda path, _: "switch_mlp." in path and path.endswith("proj"),
        )
    save_model(folder, model)
    save_config(settings, folder / "config.json")
    return folder


def test_mlx_lm_computes_our_export_as_training_does(trained, released):
    folder = released.with_name("plain")
    model, _ = load_model(folder)
    assert type(model) is kimi_k3.Model
    assert error_of(logits_by_mlx(folder, trained.tokens), trained.logits) < 1e-5
    cache = make_prompt_cache(model)
    assert_decodes(trained, lambda ids: np.array(model(mx.array([ids]), cache=cache)[0]))


def test_we_compute_a_released_folder_and_those_that_mlx_lm_made_as_it_does(released, tmp_path):
    folders = [released, made_by_mlx(tmp_path / "floats", False), made_by_mlx(tmp_path / "mxfp4", True)]
    folders.append(released.with_name("plain"))
    for folder, found in zip(folders, in_one_rank(our_logits, [(folder,) for folder in folders]), strict=True):
        error = error_of(found, logits_by_mlx(folder, TOKENS))
        print(f"{folder.name}: {error:.1e}")
        assert error < 1e-5


def test_every_byte_and_scale_decodes_as_in_mlx():
    packed = torch.arange(256, dtype=torch.uint8).repeat(4).view(8, 128)
    scales = (127 + 20 * noise("scales", (8, 8))).to(torch.uint8)
    expected = mx.dequantize(
        mx.array(packed.numpy()).view(mx.uint32), mx.array(scales.numpy()), group_size=32, bits=4, mode="mxfp4"
    )
    assert torch.equal(decode_mxfp4(packed, scales), torch.from_numpy(np.array(expected.astype(mx.float32))))


def test_a_run_starts_from_a_released_folder_without_its_vision_tower(released, corpus, tmp_path):
    keys = (
        f"model=auto checkpoint.init_from={released} residual.block_size=4 data.paths=[{corpus}] run.dir={tmp_path} "
        "train.steps=1 train.seq_len=16 train.global_batch=2 train.micro_batch=2 eval.every=0 diagnostics.every=0 "
        "run.device=cpu wandb.mode=disabled"
    )
    (outcome,) = run_command(1, "train", *keys.split())
    assert outcome.code == 0, outcome
    assert (outcome.stdout + outcome.stderr).count("vision tower is left out") == 1
    assert len(metrics_of(tmp_path)) == 1


@pytest.mark.slow
def test_eval_generate_and_export_take_a_released_folder(released, corpus, tmp_path):
    (evaluated,) = run_command(1, "eval", str(released), "--data", str(corpus), "--limit", "1", "--json")
    assert evaluated.code == 0 and json.loads(evaluated.stdout), evaluated
    generated = [
        run_command(ranks, "generate", str(released), "--prompt", "async", "--temperature", "0")[0] for ranks in (1, 2)
    ]
    assert [outcome.code for outcome in generated] == [0, 0] and generated[0].stdout == generated[1].stdout
    assert all("vision tower" in outcome.stderr for outcome in (evaluated, *generated))
    assert export(released, tmp_path / "out", "--for", "mlx", "--dtype", "float32") == 0
    assert error_of(logits_by_mlx(tmp_path / "out", TOKENS), logits_by_mlx(released, TOKENS)) < 1e-5


def test_the_released_configuration_is_our_kimi_k3():
    described = Description(Path(), k3_settings())
    assert described.differences(load_config(["model=kimi_k3"]).model) == {}
    assert described.block_size == load_config(["experiment=kimi_k3"]).residual.block_size


@pytest.mark.parametrize(
    "settings", [k3_settings() | {"model_type": "kimi_k31"}, k3_settings(dsa_config={"index_topk": 2048})]
)
def test_sparse_attention_is_refused_by_name(settings):
    with pytest.raises(InputError, match=r"Kimi K3\.1's sparse attention"):
        Description(Path(), settings)


@pytest.mark.parametrize("damage", [lambda scales: None, lambda scales: scales.repeat(1, 2), torch.Tensor.float])
def test_mxfp4_without_its_scales_is_refused(released, tmp_path, damage):
    folder = shutil.copytree(released, tmp_path / "copy")
    tensors = tensors_in(folder)
    key = min(name for name in tensors if name.endswith("weight_scale"))
    tensors[key] = damage(tensors[key])
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"must have {key}"):
        ModelFolder(folder, open_model(str(folder)).config)


def test_all_engines_serve_k3_and_the_small_experiment_by_their_own_classes():
    for experiment in ("kimi_k3", "k3_small"):
        config = load_config([f"experiment={experiment}"])
        assert not any(engine_refusals(config).values())
        served = Served(config.model, config.residual, has_router_bias=True)
        for engine in ("vllm", "sglang"):
            settings = route_for(engine, served).layout(served).settings
            assert settings["architectures"][0].startswith("Kimi")
            if experiment == "kimi_k3":
                wanted = k3_settings(num_nextn_predict_layers=None)["text_config"]
                assert {key: settings.get(key) for key in wanted} == wanted


@pytest.mark.parametrize(
    "keys",
    [
        "model.activation=situ model.moe.experts=0",
        "model.moe.latent_dim=16 model.moe.score=softmax model.moe.shared_experts=0 model.qk_norm=true",
        "model.attention=[mla] model.kv_heads=null model.mla.rope=true model.mla.output_gate=true",
        "model=tiny_hybrid model.kda.decay_lower_bound=-5",
    ],
)
def test_no_class_that_lacks_a_part_gets_the_model(keys):
    config = load_config(f"residual=prenorm {keys}".split())
    served = Served(config.model, config.residual, has_router_bias=False)
    assert route_for("transformers", served).layout(served).settings["model_type"] == "attnres"
    if "kda" not in keys:
        assert [engine for engine, reason in engine_refusals(config).items() if not reason] == ["transformers", "mlx"]


OUTSIDER = """
import sys, torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokens = torch.load(sys.argv[2])
with torch.no_grad():
    generated = model.generate(tokens[:, :12], max_new_tokens=8, do_sample=False, suppress_tokens=list(range(256, 264)))
    torch.save((model(tokens).logits, generated), sys.argv[2])
"""


@pytest.mark.slow
def test_the_folders_own_code_has_the_parts_too(tmp_path):
    """No class for K3 takes a block that ends inside a layer."""
    ours = trained_with("residual.block_size=3", tmp_path)
    for engine in ("mlx", "transformers"):
        assert export(ours.run, tmp_path / engine, "--for", engine, "--dtype", "float32") == 0
        assert settings_in(tmp_path / engine)["model_type"] == "attnres"
    assert error_of(logits_by_mlx(tmp_path / "mlx", ours.tokens), ours.logits) < 1e-5
    torch.save(ours.tokens, tmp_path / "tokens.pt")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "code"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-I", "-c", OUTSIDER, tmp_path / "transformers", tmp_path / "tokens.pt"]
    subprocess.run(command, env=environment, check=True, timeout=200)
    logits, generated = torch.load(tmp_path / "tokens.pt")
    assert error_of(logits, ours.logits) < 1e-5
    assert torch.equal(generated, ours.tokens)
    assert Description(tmp_path / "transformers").differences(open_model(str(ours.run)).config.model) == {}
