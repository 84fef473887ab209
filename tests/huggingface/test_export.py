"""`attnres export`, judged by transformers. `test_import.py` has the way back."""

import errno
import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from attnres_train.config.typed import as_plain
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface import export as exporter
from attnres_train.huggingface import weights
from attnres_train.serving.advice import route_for
from attnres_train.serving.route import Served
from exported import (
    MODELS,
    config_of,
    edit_manifest,
    export,
    save_model,
    settings_in,
    tensors_in,
    with_bytes,
)
from ranks import exit_codes, run_ranks, started_command
from small import assert_close


@pytest.mark.parametrize("name", MODELS)
def test_transformers_gives_our_logits_with_and_without_a_cache(exports, name):
    seen, ours = exports.seen[name], exports.logits[name]
    assert seen["class"] == (
        "KimiLinearForCausalLM" if name in ("kimi_prenorm", "kimi_dense") else "AttnResForCausalLM"
    )
    assert not seen["complaints"] and ours.std() > 0.3
    cached, alone, tokens = seen["generation"]
    for found, expected in [(seen["logits"], ours), (seen["in_two_parts"], ours), (cached, alone)]:
        assert (found - expected).abs().max() < 1e-5
    assert torch.equal(tokens, alone[..., :256].argmax(-1))


def test_no_class_loads_an_export_without_its_depth_weights(exports):
    for name in ("kimi_block", "odd_block", "full", "only_kda", "saved_block"):
        assert all("trust_remote_code=True" in str(refusal) for refusal in exports.seen[name]["refusals"]), name
    assert exports.seen["kimi_prenorm"]["refusals"] == [None] * 4
    assert torch.equal(exports.seen["saved_block"]["logits"], exports.seen["kimi_block"]["logits"])
    native_class, no_blocks, no_weights = exports.seen["mixed_up"]
    assert native_class and "_res_norm.weight is unexpected" in no_blocks and "is missing" in no_weights


def test_the_tokenizers_give_the_ids_of_prepare(exports):
    for name, choice in {"bytes": "bytes", "merges": str(exports.root / "merges.json")}.items():
        texts, ids, eos, decoded = exports.seen[name]
        prepared = load_tokenizer(choice).encode([text.encode() for text in texts]).ids.tolist()
        assert [token for row in ids for token in [*row, eos]] == prepared
        assert decoded == texts
    generation = json.loads((exports.root / "full/export/generation_config.json").read_text())
    assert generation["suppress_tokens"] == list(range(257, 264))


def test_a_kimi_linear_model_has_the_names_shapes_and_keys_that_vllm_reads(exports):
    """As vLLM 0.35 defines them."""
    kda = {"A_log": (1, 1, 4, 1), "dt_bias": (40,), "b_proj.weight": (4, 32), "o_norm.weight": (10,)}
    kda |= {f"{x}_proj.weight": (40, 32) for x in "qkv"} | {f"{x}_conv1d.weight": (40, 1, 4) for x in "qkv"}
    kda |= {f"{x}_a_proj.weight": (10, 32) for x in "fg"} | {f"{x}_b_proj.weight": (40, 10) for x in "fg"}
    mla = {"q_proj.weight": (104, 32), "kv_a_proj_with_mqa.weight": (64, 32), "kv_b_proj.weight": (80, 48)}
    mla |= {"kv_a_layernorm.weight": (48,)}
    dense = {"mlp.gate_proj.weight": (56, 32), "mlp.up_proj.weight": (56, 32), "mlp.down_proj.weight": (32, 56)}
    moe = {"gate.weight": (8, 32), "gate.e_score_correction_bias": (8,)}
    for routed, shared, shape in [("w1", "gate", (24, 32)), ("w3", "up", (24, 32)), ("w2", "down", (32, 24))]:
        moe |= {f"experts.{e}.{routed}.weight": shape for e in range(8)}
        moe[f"shared_experts.{shared}_proj.weight"] = shape
    moe = {f"block_sparse_moe.{name}": shape for name, shape in moe.items()}
    expected = {"model.embed_tokens.weight": (264, 32), "lm_head.weight": (264, 32), "model.norm.weight": (32,)}
    expected |= {"model.output_attn_res_proj.weight": (1, 32), "model.output_attn_res_norm.weight": (32,)}
    for layer, (attention, mlp) in enumerate([(kda, dense), (kda, moe), (mla, moe)]):
        own = {f"self_attn.{name}": shape for name, shape in (attention | {"o_proj.weight": (32, 40)}).items()} | mlp
        own |= {f"{x}_layernorm.weight": (32,) for x in ("input", "post_attention")}
        for read in ("self_attention", "mlp"):
            own |= {f"{read}_res_proj.weight": (1, 32), f"{read}_res_norm.weight": (32,)}
        expected |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    folder = exports.root / "kimi_block" / "export"
    assert {name: tensor.shape for name, tensor in tensors_in(folder).items()} == expected

    settings = settings_in(folder)
    layers = {"kda_layers": [1, 2], "full_attn_layers": [3]}
    keys = {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "attn_res_block_size": 2,
        "linear_attn_config": layers | {"num_heads": 4, "head_dim": 10, "short_conv_kernel_size": 4},
        "mla_use_nope": True,
        "q_lora_rank": None,
        "kv_lora_rank": 48,
        "qk_rope_head_dim": 16,
        "v_head_dim": 10,
        "num_experts": 8,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "moe_renormalize": True,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
    }
    assert {key: settings[key] for key in keys} == keys
    assert "logit_scale" not in settings  # vLLM would scale the head's output by it
    assert "attn_res_block_size" not in settings_in(exports.root / "odd_block" / "export")


@pytest.mark.parametrize(
    "change", ["residual.block_size=3", "residual.name=full", "model.mla.rope=true", "model.attention=[gqa]"]
)
def test_a_model_that_vllm_would_misread_does_not_call_itself_kimi_linear(change):
    config = config_of("kimi_block", change)
    served = Served(config.model, config.residual, has_router_bias=True)
    settings = route_for("transformers", served).layout(served).settings
    assert (settings["model_type"], settings["architectures"]) == ("attnres", ["AttnResForCausalLM"])


def test_shards_are_bounded_and_bfloat16_spares_what_needs_float32(exports):
    folder = exports.root / "kimi_block" / "export"
    shards = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= 30_000 for shard in shards.values())
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1

    narrow = tensors_in(exports.root / "bfloat16")
    for name, wide in tensors_in(folder).items():
        dtype = torch.float32 if name.endswith(("correction_bias", "A_log", "dt_bias")) else torch.bfloat16
        loaded = re.sub(r"\.experts\.\d+\..*", ".experts.down_proj", name)  # the model stacks them
        assert narrow[name].dtype == exports.seen["bfloat16"][loaded] == dtype
        assert torch.equal(narrow[name], wide.to(dtype))
    assert all(logits.isfinite().all() for logits in exports.seen["bfloat16_generation"])


def test_a_checkpoint_of_any_layout_gives_the_same_files(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "SHARD_BYTES", 30_000)
    run_ranks(2, save_model, config_of("odd_block", "parallel.tp=2 parallel.ep=2"), tmp_path)
    (tmp_path / "empty").mkdir()
    assert export(tmp_path, tmp_path / "empty") == 0
    assert_close(tensors_in(tmp_path / "empty"), tensors_in(exports.root / "odd_block" / "export"), 0)


def test_a_failed_export_says_why_and_leaves_nothing(exports, tmp_path, capsys, monkeypatch):
    run, home = shutil.copytree(exports.root / "full", tmp_path / "run"), tmp_path / "home"
    (home / "taken").mkdir(parents=True)
    (home / "taken" / "mine").write_text("mine")

    def fails(message, run=run, out=home / "new" / "out", code=2):
        assert export(run, out) == code
        assert message in capsys.readouterr().err
        assert sorted(path.name for path in home.rglob("*")) == ["mine", "taken"]
        assert (home / "taken" / "mine").read_text() == "mine"

    fails("holds no checkpoint", run=home)
    fails("is no folder", run=home / "absent")
    fails("--tokenizer", run=exports.root / "foreign")
    fails("is not an empty folder", out=home / "taken")
    fails("is not an empty folder", out=home / "taken" / "mine")
    fails("cannot be written", out=home / "taken" / "mine" / "below")

    plain = as_plain(config_of("full"))["residual"]
    options = {"name": "mhc", "weighting": "sigmoid", "query": "input", "key_norm": False, "heads": 2, "window": 2}
    for key, value in options.items():
        edit_manifest(run, lambda manifest, change={key: value}: manifest.config.update(residual=plain | change))
        fails(f"residual.{key}={str(value).lower()}, which cannot be exported")
    edit_manifest(run, lambda manifest: manifest.config.update(residual=plain | {"name": "prenorm"}))
    fails("which an export has no place for")
    edit_manifest(run, lambda manifest: manifest.config.update(residual=plain | {"logit_scale": 1e39}))
    fails("depth_query in")
    edit_manifest(run, lambda manifest: manifest.config.update(residual=plain))

    def full_disk(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(exporter, "sync", full_disk)
        fails("No space left", code=1)
        patch.setattr(exporter, "sync", lambda path: signal.raise_signal(signal.SIGTERM))
        fails("interrupted", code=1)
    with_bytes("checkpoints/*/rank_*", lambda data: data[:-4] + b"\x01\x02\x03\x04")(run)
    fails("does not match its checksum")
    read_shards = weights.read_shards
    monkeypatch.setattr(weights, "read_shards", lambda path, *rest: shutil.rmtree(path) or read_shards(path, *rest))
    fails("was deleted while it was being read", code=1)


def test_a_folder_that_appears_meanwhile_is_not_overwritten(exports, tmp_path, monkeypatch):
    def rival(path):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "config.json").write_text("theirs")

    monkeypatch.setattr(exporter, "sync", rival)
    assert export(exports.root / "full", tmp_path / "out") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.json", "out"]
    assert (tmp_path / "out" / "config.json").read_text() == "theirs"


def die_in_the_second_shard():
    exporter.SHARD_BYTES, write = 30_000, exporter.write_tensors

    def dying(path, *rest):
        write(path, *rest)
        if path.name.startswith("model-00002"):
            signal.raise_signal(signal.SIGKILL)

    exporter.write_tensors = dying


def test_the_next_export_clears_what_a_killed_one_left(exports, tmp_path):
    (home := tmp_path / "home").mkdir()
    words = ["export", exports.root / "full", "--out", home / "out"]
    with started_command(1, words, tmp_path, die_in_the_second_shard) as processes:
        assert exit_codes(processes) == [-signal.SIGKILL]
    assert len(list(home.rglob("*.safetensors"))) == 2
    assert export(exports.root / "full", home / "out") == 0
    assert [path.name for path in home.iterdir()] == ["out"]
    assert [path.name for path in home.rglob("*.safetensors")] == ["model-00001-of-00001.safetensors"]


def test_only_an_export_to_the_same_folder_has_to_wait(exports, tmp_path, capsys):
    with exporter.new_folder(tmp_path / "a" / "model") as draft:
        (draft / "mine").touch()
        assert export(exports.root / "full", tmp_path / "a" / "model") == 2
        assert "another process is writing" in capsys.readouterr().err
        assert export(exports.root / "full", tmp_path / "b" / "model") == 0
    assert (tmp_path / "a" / "model" / "mine").exists()


@pytest.mark.parametrize("name", ["kimi_block", "odd_block", "window", "only_kda"])
def test_packed_samples_do_not_see_each_other(exports, name):
    torch.testing.assert_close(*exports.seen[name]["packed"], atol=1e-5, rtol=0)
