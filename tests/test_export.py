"""Export to Hugging Face folders, and runs that start from them. One file, since all share the slow `exports`."""

import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from attnres_parallel.errors import InputError
from attnres_parallel.sharding import Shard
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.start import resume_or_start
from attnres_train.checkpoint.storage import Manifest
from attnres_train.cli import main
from attnres_train.config.compose import load_config
from attnres_train.config.overrides import parse_overrides
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, build
from attnres_train.huggingface import export as exporter
from attnres_train.huggingface import importer
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.prepare.tokenizer import load_tokenizer
from attnres_train.progress import Progress
from ranks import run_command, run_ranks
from small import HYBRID, assert_close, engine_for, metrics_of, perturb, random_batch, small_config, state_of

KIMI = "model=tiny_hybrid model.attention=[kda]"
MODELS = {
    "kimi_block": f"{KIMI} residual.block_size=4 residual.logit_scale=0.7 model.tie_embeddings=true",
    "kimi_prenorm": f"{KIMI} residual=prenorm model.moe.shared_experts=2",
    "kimi_dense": f"{KIMI} residual=prenorm model.moe.experts=0 model.attention=[mla] model.layers=1",
    "odd_block": f"{HYBRID} model.mla.rope=true model.rope_base=50 model.moe.shared_experts=0 model.moe.dense_layers=0",
    "full": "residual=full residual.logit_scale=3 model.qk_norm=false model.tie_embeddings=true model.layers=2",
    "only_kda": "residual=prenorm model.attention=[kda] model.kda.conv_size=2 model.moe.experts=0 model.layers=2",
}
TOKENS = random_batch(small_config("train.micro_batch=4"))
NO_DATA = SimpleNamespace(description=list, sources=[])
VERSION_1 = Path(__file__).parent / "fixtures" / "export_1"


def config_of(name, more=""):
    return changed(small_config(f"{MODELS[name]} train.micro_batch=4"), more)


def changed(config, words):
    """Without Hydra, which would take a tenth of these tests' time."""
    values = as_plain(config)
    for key, value in parse_overrides(words.split(), groups=())[1]:
        *sections, last = key.split(".")
        reduce(getitem, sections, values)[last] = value
    return build(Config, values)


def weights_of(engine):
    return {name: tensor for name, tensor in state_of(engine).items() if name.startswith(("weight/", "buffer/"))}


def logits_of(engine):
    logits = []
    engine.stage(0).head.register_forward_hook(lambda _, __, output: logits.append(output.clone()))
    engine.evaluate(TOKENS)
    return logits[0].view(*TOKENS.tokens.T.shape, -1).transpose(0, 1)


def save_model(config, run_dir):
    """Inside a rank."""
    data = [{"metadata": [{"tokenizer": "bytes", "vocab_size": 257, "eod_id": 256}]}]
    with engine_for(config) as engine:
        perturb(engine)
        manifest = Manifest(Progress(), as_plain(config), data, [])
        Checkpoints(run_dir, engine.groups.control).save(manifest, engine.shards(with_copies=False))
        return weights_of(engine), logits_of(engine) if engine.groups.world.size() == 1 else None


def start(config, origin, with_logits=False):
    """Inside a rank. Whatever the start leaves out stays NaN."""
    run, checkpoint = replace(config.run, dir=f"{origin}/absent"), replace(config.checkpoint, init_from=str(origin))
    with engine_for(replace(config, run=run, checkpoint=checkpoint)) as engine:
        for shard in engine.shards(with_copies=True):
            shard.values.fill_(torch.nan)
        resume_or_start(engine, NO_DATA)
        return logits_of(engine) if with_logits else weights_of(engine)


def in_one_rank(function, calls):
    """A rank's first engine costs far more than its later ones."""
    return run_ranks(1, _each, function, calls)[0]


def _each(function, calls):
    return [function(*arguments) for arguments in calls]


def export(run, out, *flags):
    return main(["export", str(run), "--out", str(out), *map(str, flags)])


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_settings(folder, changes):
    (folder / "config.json").write_text(json.dumps(settings_in(folder) | changes))


def edit_manifest(run, edit):
    (path,) = (run / "checkpoints").iterdir()
    manifest = Manifest.read(path)
    edit(manifest)
    manifest.write(path)


def tokenizer_with_merges(path):
    """It would add a start token, cut texts short and pad them, none of which `prepare` does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=263, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator(["one two one two"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each model's checkpoint in ROOT/NAME, its export in ROOT/NAME/export, and what an outsider saw of them."""
    base = tmp_path_factory.getbasetemp()
    home = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # made once for all workers
    root = home / "exports"
    with (home / "exports.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "seen.pt").exists():
            shutil.rmtree(root, ignore_errors=True)
            make_exports(root)
    return SimpleNamespace(root=root, seen=torch.load(root / "seen.pt"), **torch.load(root / "ours.pt"))


def make_exports(root):
    saved = in_one_rank(save_model, [(config_of(name), root / name) for name in MODELS])
    weights, logits = (dict(zip(MODELS, column, strict=True)) for column in zip(*saved, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "SHARD_BYTES", 30_000)  # less than an embedding
        for name in MODELS:
            assert export(root / name, root / name / "export") == 0
    assert export(root / "kimi_block", root / "bfloat16", "--dtype", "bfloat16") == 0
    foreign = shutil.copytree(root / "full" / "checkpoints", root / "foreign" / "checkpoints").parent
    edit_manifest(foreign, lambda manifest: manifest.data.clear())
    assert export(foreign, root / "merges", "--tokenizer", tokenizer_with_merges(root / "merges.json")) == 0

    torch.save({"weights": weights, "logits": logits}, root / "ours.pt")
    torch.save(TOKENS.tokens, root / "tokens.pt")
    outsider = subprocess.run(
        [sys.executable, "-I", Path(__file__).with_name("outsider.py"), root],
        env=os.environ | {"HF_HOME": str(root / "home"), "HF_MODULES_CACHE": str(root / "code"), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert outsider.returncode == 0, outsider.stderr[-3000:]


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
    settings = exporter.settings_for(config_of("kimi_block", change), "float32", 256)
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
        assert narrow[name].dtype == exports.seen["bfloat16"][name] == dtype
        assert torch.equal(narrow[name], wide.to(dtype))
    assert all(logits.isfinite().all() for logits in exports.seen["bfloat16_generation"])


def test_a_checkpoint_of_any_layout_gives_the_same_files(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "SHARD_BYTES", 30_000)
    run_ranks(2, save_model, config_of("odd_block", "parallel.tp=2 parallel.ep=2"), tmp_path)
    (tmp_path / "empty").mkdir()
    assert export(tmp_path, tmp_path / "empty") == 0
    assert_close(tensors_in(tmp_path / "empty"), tensors_in(exports.root / "odd_block" / "export"), 0)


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
    """The epsilon is too small to matter here. Otherwise a read of N sources acts as if it were N x N times larger."""
    plain = "model.norm_eps=1e-12"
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

    assert "residual.window=null" in train(1, f"{words}{folder} residual.window=2", "window", code=2).stderr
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
        ("kimi_prenorm", "residual.name=mhc", "residual.name=prenorm"),
        ("kimi_prenorm", "model.tie_embeddings=true", "model.tie_embeddings=false"),
        ("kimi_prenorm", "model.attention=[mla]", "'model.attention=[kda]' model.last_attention=mla"),
        ("full", "model.tie_embeddings=false", "model.tie_embeddings=true"),
    ]:
        assert refusal_of(exports.root / name / "export", config_of(name, change)).endswith(f"set: {advice}")


def test_data_of_another_tokenizer_gets_a_warning(exports, corpus, tmp_path, monkeypatch):
    warnings, config = [], config_of("full", f"data.paths=[{corpus}]")
    monkeypatch.setattr(importer.log, "warning", warnings.append)
    bare = shutil.copytree(exports.root / "full/export", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    edit_settings(bare, {"eos_token_id": [3, 256]})
    for folder in (exports.root / "full/export", bare, exports.root / "merges"):
        ModelFolder(folder, config)
    (warning,) = warnings
    assert "merges: it has 257 ids, not 263 and it ends documents with 256, not 1." in warning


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
    assert Description(tmp_path).differences(load_config(["model=paper_48b"])) == {}


def rewritten(edit):
    def damage(folder):
        tensors = tensors_in(folder)
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def with_bytes(pattern, edit):
    def damage(folder):
        path = min(folder.glob(pattern))
        path.write_bytes(edit(path.read_bytes()))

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
    "model_type=llama": with_settings(model_type="llama"),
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


def test_an_export_of_version_1_still_starts_a_run():
    """Never regenerate it. The expected logits are those of the run that it was exported from."""
    words = (VERSION_1 / "overrides.txt").read_text().strip()
    (logits,) = run_ranks(1, start, small_config(words), VERSION_1, True)
    expected = torch.tensor(json.loads((VERSION_1 / "last_logits.json").read_text()))
    assert (logits[:, -1, :8] - expected).abs().max() < 1e-5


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
    read_shards = exporter.read_shards
    monkeypatch.setattr(exporter, "read_shards", lambda path, *rest: shutil.rmtree(path) or read_shards(path, *rest))
    fails("was deleted while it was being read", code=1)


def test_a_folder_that_appears_meanwhile_is_not_overwritten(exports, tmp_path, monkeypatch):
    def rival(path):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "config.json").write_text("theirs")

    monkeypatch.setattr(exporter, "sync", rival)
    assert export(exports.root / "full", tmp_path / "out") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.json", "out"]
    assert (tmp_path / "out" / "config.json").read_text() == "theirs"
