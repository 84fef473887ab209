"""Runs that start from a Hugging Face folder."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import InputError
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface import importer
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.loading import load_config
from attnres_train.training.resume.init_from import with_like_sum
from attnres_train.training.resume.start import first_weights
from exported import (
    MODELS,
    changed,
    config_of,
    export,
    in_one_rank,
    logits_of,
    save_model,
    settings_in,
    tensors_in,
    weights_of,
    with_bytes,
)
from ranks import run_command, run_ranks
from small import assert_close, engine_for, metrics_of, small_config

NO_DATA = SimpleNamespace(tokenizer=None, description=list, sources=[])
FIXTURES = Path(__file__).parents[1] / "fixtures"


def start(config, origin, with_logits=False):
    """Inside a rank. Whatever the start leaves out stays NaN."""
    run, checkpoint = replace(config.run, dir=f"{origin}/absent"), replace(config.checkpoint, init_from=str(origin))
    with engine_for(with_like_sum(replace(config, run=run, checkpoint=checkpoint))) as engine:
        for shard in engine.shards(with_copies=True):
            shard.values.fill_(torch.nan)
        first_weights(engine, NO_DATA)
        return logits_of(engine) if with_logits else weights_of(engine)


def edit_settings(folder, changes):
    (folder / "config.json").write_text(json.dumps(settings_in(folder) | changes))


@pytest.mark.parametrize(
    ("name", "folder", "world", "layout"),
    [
        pytest.param("kimi_block", "kimi_block/export", 2, "parallel.pp=2", marks=pytest.mark.slow),
        ("odd_block", "odd_block/export", 2, "optim.name=adamw parallel.tp=2 parallel.ep=2"),
    ],
)
def test_import_gives_back_every_bit_under_any_layout(exports, name, folder, world, layout):
    found = run_ranks(world, start, config_of(name, layout), exports.root / folder)[0]
    assert_close(found, exports.weights[name], 0)


def test_import_gives_back_every_bit_of_each_export_and_of_what_transformers_saves(exports):
    folders = {f"{name}/export": name for name in MODELS} | dict.fromkeys(["saved", "saved_fused"], "kimi_prenorm")
    calls = [(config_of(name), exports.root / folder) for folder, name in folders.items()]
    for found, name in zip(in_one_rank(start, calls), folders.values(), strict=True):
        assert_close(found, exports.weights[name], 0)


def test_another_logit_scale_keeps_the_function(exports):
    config = config_of("kimi_block", "residual.logit_scale=5")
    for logits in in_one_rank(start, [(config, exports.root / f, True) for f in ("saved_block", "kimi_block/export")]):
        assert (logits - exports.logits["kimi_block"]).abs().max() < 1e-5


def test_prenorm_goes_on_as_attnres_with_the_same_function(tmp_path):
    plain = "model.norm_eps=1e-2"
    ((weights, expected),) = run_ranks(1, save_model, config_of("kimi_prenorm", plain), tmp_path / "run")
    assert export(tmp_path / "run", tmp_path / "export") == 0
    starts = {"run": "residual.name=block", "export": "residual.name=full"}
    calls = [(config_of("kimi_prenorm", f"{plain} {new}"), tmp_path / origin, True) for origin, new in starts.items()]
    *continued, found = in_one_rank(start, [*calls, (calls[0][0], tmp_path / "export")])
    for logits in continued:
        assert (logits - expected).abs().max() < 1e-5

    added = {name: found.pop(name) for name in found.keys() - weights.keys()}
    assert_close(found, weights, 0)
    assert len(added) == 14 and all((tensor == name.endswith("norm")).all() for name, tensor in added.items())


def test_training_starts_from_an_export_and_all_ranks_refuse_a_bad_one(exports, train, tmp_path):
    words = f"{MODELS['kimi_prenorm']} residual=block train.stop_at=1 eval.every=0 checkpoint.init_from="
    folder = shutil.copytree(exports.root / "saved_fused", tmp_path / "folder")
    assert "from PreNorm" in train(1, f"{words}{folder}").stdout
    assert metrics_of(tmp_path / "run")[0]["loss"] > 0
    outcomes = run_command(2, "export", tmp_path / "run", "--out", tmp_path / "new" / "again")
    assert [outcome.code for outcome in outcomes] == [0, 0] and (tmp_path / "new/again/config.json").exists()

    assert "another function" in train(1, f"{words}{folder} residual.window=2", "window").stdout
    back = f"{words}{tmp_path}/run residual=prenorm"
    assert "residual.name=block" in train(1, back, "back", code=2).stderr
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][3, 3] = torch.nan  # which only the last stage reads
    save_file(tensors, folder / "model.safetensors")
    assert "lm_head.weight" in train(2, f"{words}{folder} parallel.pp=2", "spoilt", code=2).stderr


def refusal_of(folder, config):
    with pytest.raises(InputError) as caught:
        ModelFolder(folder, config)
    return str(caught.value)


@pytest.mark.parametrize("name", ["kimi_block", "odd_block", "full", "only_kda"])
def test_a_mismatch_names_all_the_keys_to_set(exports, name):
    folder, wrong = exports.root / name / "export", "model=paper_194m model.norm_eps=1e-6 model.moe.route_scale=1"
    wrong += " model.moe.top_k=1 residual=block_multihead residual.block_size=5"
    advice = shlex.split(refusal_of(folder, small_config(wrong)).partition("set: ")[2])
    config = changed(small_config(wrong), " ".join(advice))
    shards = [Shard(key, t.shape, (0,) * t.dim(), torch.empty_like(t)) for key, t in exports.weights[name].items()]
    ModelFolder(folder, config).fill(shards)
    # These leave no trace in the shapes.
    original = config_of(name).model
    assert config.model.norm_eps == original.norm_eps
    if name == "odd_block":
        assert (config.model.moe.route_scale, config.model.moe.top_k, config.model.rope_base) == (2.5, 2, 50)
        assert config.model.mla.rope and (config.residual.block_size, config.residual.heads) == (3, 1)


def test_a_mismatch_names_no_other_keys(exports):
    for name, change, advice in [
        ("kimi_block", "residual.name=prenorm", "residual.name=block residual.block_size=4"),
        ("kimi_block", "model.moe.top_k=3 model.qk_norm=false", "model.moe.top_k=2"),
        ("kimi_prenorm", "model.tie_embeddings=true", "model.tie_embeddings=false"),
        ("kimi_prenorm", "model.attention=[mla]", "'model.attention=[kda]' model.last_attention=mla"),
        ("full", "model.tie_embeddings=false", "model.tie_embeddings=true"),
    ]:
        assert refusal_of(exports.root / name / "export", config_of(name, change)).endswith(f"set: {advice}")


def test_a_folder_without_a_tokenizer_gets_warnings(exports, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(importer.log, "warning", warnings.append)
    bare = shutil.copytree(exports.root / "full/export", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    edit_settings(bare, {"eos_token_id": [3, 4]})
    for folder in (exports.root / "full/export", bare):
        ModelFolder(folder, config_of("full")).check_tokenizer(TokenizerIdentity.of(load_tokenizer("bytes")))
    assert len(warnings) == 2 and "with 3" in warnings[0] and "tokenizer.json" in warnings[1]


def test_the_released_configuration_is_the_48b_model(tmp_path):
    mla = [4, 8, 12, 16, 20, 24, 27]
    attention = {"full_attn_layers": mla, "kda_layers": sorted(set(range(1, 28)) - set(mla))}
    settings = {
        "model_type": "kimi_linear",
        "linear_attn_config": attention | {"head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4},
        "vocab_size": 163840,
        "hidden_size": 2304,
        "num_hidden_layers": 27,
        "intermediate_size": 9216,
        "num_attention_heads": 32,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "mla_use_nope": True,
        "head_dim": 72,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rms_norm_eps": 1e-5,
        "num_experts": 256,
        "num_experts_per_token": 8,
        "num_shared_experts": 1,
        "moe_intermediate_size": 1024,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.446,
        "num_expert_group": 1,
        "rope_theta": 1e4,
    }
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert Description(tmp_path).differences(load_config(["model=paper_48b"]).model) == {}


def rewritten(edit):
    def damage(folder):
        tensors = tensors_in(folder)
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def with_settings(**changes):
    return lambda folder: edit_settings(folder, changes)


NORM, INDEX = "model.norm.weight", "model.safetensors.index.json"
DAMAGE = {
    "lacks model.output_attn_res_proj.weight": rewritten(lambda t: t.pop("model.output_attn_res_proj.weight")),
    "lacks lm_head.weight": rewritten(lambda t: t.pop("lm_head.weight")),
    "holds stray, which": rewritten(lambda t: t.update(stray=torch.ones(1))),
    f"{NORM} as [2, 16]": rewritten(lambda t: t.update({NORM: t[NORM].view(2, 16)})),
    "is I8": rewritten(lambda t: t.update({NORM: t[NORM].to(torch.int8)})),
    "is not finite": rewritten(lambda t: t[NORM][5].fill_(-torch.inf)),
    "is cut short": with_bytes("model-00003*", lambda data: data[:-4]),
    "does not match its checksum": with_bytes("model-00003*", lambda data: data[:-4] + bytes(4)),
    "safetensors is missing": lambda folder: min(folder.glob("model-00002*")).unlink(),
    "Only safetensors": lambda folder: (folder / INDEX).unlink(),
    "has no weight_map": with_bytes(INDEX, lambda data: data.replace(b'"model-00001', b'"../model-00001')),
    "config.json is no valid JSON": with_bytes("config.json", lambda data: data[:90]),
    "holds no JSON object": with_bytes("config.json", lambda data: b"[]"),
    "_res_norm.weight and 13 more, which": with_settings(attn_res_block_size=None),
    "format version 2": with_settings(attnres_format_version=2),
    "model_type=gpt2": with_settings(model_type="gpt2"),
    "lacks hidden_size": with_settings(hidden_size=None),
    'hidden_size="32"': with_settings(hidden_size="32"),
    "one kind of attention": with_settings(layer_types=["full_attention"]),
    "moe_renormalize=false": with_settings(moe_renormalize=False),
    "mla_use_nope=false": with_settings(mla_use_nope=False),
    "v_head_dim=12": with_settings(v_head_dim=12),
    "quantization_config.bits=4": with_settings(quantization_config={"bits": 4}),
    "mlp_layer_types=": with_settings(mlp_layer_types=["sparse", "dense", "sparse"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_folder_is_refused_by_name(exports, tmp_path, message):
    folder = shutil.copytree(exports.root / "kimi_block" / "export", tmp_path / "copy")
    DAMAGE[message](folder)
    shards = [Shard(key, t.shape, (0,) * t.dim(), t.clone()) for key, t in exports.weights["kimi_block"].items()]
    with pytest.raises(InputError) as caught:
        ModelFolder(folder, config_of("kimi_block")).fill(shards)
    assert message in str(caught.value) and str(folder) in str(caught.value)


@pytest.mark.parametrize("name", ["export_1", "export_0.2"])
def test_an_export_of_each_release_still_starts_a_run(name, tmp_path):
    """Never regenerate them. The expected logits are those of the run that each was exported from."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    words = (folder / "overrides.txt").read_text().strip()
    (logits,) = run_ranks(1, start, small_config(words), folder, True)
    expected = torch.tensor(json.loads((folder / "last_logits.json").read_text()))
    assert (logits[:, -1, :8] - expected).abs().max() < 1e-5
