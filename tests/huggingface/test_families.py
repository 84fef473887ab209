"""Open models of every family, against transformers' own classes: in, through training, and out again."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.config.typed import as_plain
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.shipped.modeling_attnres import AttnResForCausalLM, AttnResModel
from attnres_train.huggingface.tokenizer import tokenizer_files
from attnres_train.loading import load_config, load_sweep
from attnres_train.schema.cost import part_costs
from attnres_train.training.resume.init_from import with_like_sum
from attnres_train.training.resume.start import first_weights
from exported import (
    TOKENS,
    changed,
    edit_manifest,
    export,
    in_one_rank,
    logits_of,
    settings_in,
    tensors_in,
    tokenizer_with_merges,
)
from families import VARIANTS, family_model
from ranks import run_command, run_ranks
from small import assert_close, engine_for, gradients_of, metrics_of, perturb

KEYS = "model=auto residual.block_size=2 train.seq_len=16 train.global_batch=4 run.device=cpu wandb.mode=disabled"
NO_DATA = SimpleNamespace(tokenizer=None, description=list, sources=[])


def saved(variant, folder, **changes):
    model = family_model(variant, **changes)
    model.save_pretrained(folder)
    return model


def with_tokenizer(folder):
    for name, content in tokenizer_files(load_tokenizer("bytes"), 264).items():
        (folder / name).write_text(json.dumps(content))


def config_for(folder, more=""):
    more = f"train.micro_batch=4 residual.name=prenorm model.moe.balance_weight=0 {more}"
    return load_config([*KEYS.split(), *more.split(), f"checkpoint.init_from={folder}", f"run.dir={folder}/run"])


def look(config, run_dir=None, is_moved=False, batch=TOKENS):
    """Inside a rank: a step's loss and gradients, and the logits."""
    with engine_for(config := with_like_sum(config)) as engine:
        for shard in engine.shards(with_copies=True):
            shard.values.fill_(torch.nan)
        first_weights(engine, NO_DATA)
        if is_moved:
            perturb(engine)
        if run_dir:
            data = [{"metadata": [{"tokenizer": "bytes", "vocab_size": 257, "eod_id": 256}]}]
            manifest = Manifest(Progress(), as_plain(config), data, [])
            Checkpoints(run_dir, engine.groups.control).save(manifest, engine.shards(with_copies=False))
        loss = engine.compute_gradients(engine.own_rows(batch)).loss
        is_plain = engine.groups.world.size() == 1 and batch is TOKENS
        return loss, gradients_of(engine), logits_of(engine) if is_plain else None


def their_step(model, config, folder, batch=TOKENS):
    """The loss, and the gradients under our names."""
    loss = torch.nn.functional.cross_entropy(model(batch.tokens).logits.flatten(0, 1), batch.labels.flatten())
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad.float()
    model.save_pretrained(folder)
    stored = ModelFolder(folder, config)
    shapes = {name: shape for entry in stored._entries for name, shape in entry.parts.items() if "weight/" in name}
    stored.fill(shards := [Shard(name, shape, (0,) * len(shape), torch.empty(shape)) for name, shape in shapes.items()])
    return loss.item(), {shard.name.removeprefix("weight/"): shard.values for shard in shards}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_family_comes_in_and_goes_out_as_the_same_function(variant, tmp_path):
    model = saved(variant, tmp_path / "in")
    expected = model(TOKENS.tokens).logits.detach()
    config = config_for(tmp_path / "in")
    block, full = (changed(config, f"residual.name={name}") for name in ("block", "full"))
    calls = [(config, tmp_path / "plain"), (block,), (full,), (block, tmp_path / "moved", True)]
    plain, *converted, moved = in_one_rank(look, calls)
    loss, gradients = their_step(model, config, tmp_path / "gradients")
    assert plain[0] == pytest.approx(loss, abs=1e-5)
    assert_close(plain[1], gradients, 1e-5)
    for _, _, logits in (plain, *converted):
        assert (logits - expected).abs().max() < 1e-5

    assert export(tmp_path / "plain", tmp_path / "out") == export(tmp_path / "moved", tmp_path / "attnres") == 0
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(back) is type(model) and torch.equal(back(TOKENS.tokens).logits, expected)
    assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), 0)
    assert (
        AttnResForCausalLM.from_pretrained(tmp_path / "attnres")(TOKENS.tokens).logits - moved[2]
    ).abs().max() < 2e-5
    assert Description(tmp_path / "attnres").keys.items() >= {
        (key, value)
        for key, value in Description(tmp_path / "in").keys.items()
        if key.startswith(("rope", "mla", "qk"))
    }


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("qwen3", "parallel.tp=2 parallel.pp=2 train.micro_batch=1"),
        ("deepseek_v3", "parallel.tp=2 parallel.cp=2 parallel.ep=4 train.recompute=full"),
    ],
)
def test_under_a_layout_it_has_the_gradients_of_transformers(variant, layout, tmp_path):
    model = saved(variant, tmp_path / "in")
    config = config_for(tmp_path / "in", layout)
    loss, gradients, _ = run_ranks(4, look, config)[0]
    expected = their_step(model, config, tmp_path / "gradients")
    assert loss == pytest.approx(expected[0], abs=1e-5)
    assert_close(gradients, expected[1], 1e-5)


@pytest.mark.slow
def test_the_real_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    ids = transformers.AutoTokenizer.from_pretrained(name)(Path(json.__file__).read_text()).input_ids
    windows = torch.tensor(ids[:68]).view(4, 17)
    batch = TOKENS._replace(tokens=windows[:, :-1], labels=windows[:, 1:])
    config = config_for(name, f"model.source={name}")
    config = replace(config, run=replace(config.run, dir=str(tmp_path / "run")))
    (exact_loss, exact), (_, rounded) = (
        their_step(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), config, tmp_path / "g", batch)
        for dtype in (torch.float64, torch.float32)
    )

    def worst_error(gradients):
        return max(float((gradients[key] - each).norm() / each.norm()) for key, each in exact.items())

    errors = {}
    for scheme in ("prenorm", "block", "full"):
        ((loss, gradients, _),) = run_ranks(1, look, changed(config, f"residual.name={scheme}"), None, False, batch)
        errors[scheme] = worst_error(gradients)
        print(f"{scheme}: loss {loss - exact_loss:.1e}, gradients {errors[scheme]:.1e}")
        assert loss == pytest.approx(exact_loss, abs=1e-5)
    print(f"transformers in float32: gradients {worst_error(rounded):.1e}")
    # Rounding in float32 keeps this model from the small ones' 1e-5, in transformers too.
    assert max(errors.values()) <= min(2e-4, worst_error(rounded)), errors


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_moe", "deepseek_v3"])
def test_generate_takes_a_folder(variant, tmp_path):
    model = saved(variant, tmp_path)
    with_tokenizer(tmp_path)
    ids = model.generate(torch.tensor([list(b"some words")]), max_new_tokens=8, suppress_tokens=list(range(257, 264)))
    words = ["generate", tmp_path, "--prompt", "some words", "--max-tokens", 8, "--temperature", 0, "--chunk", 4]
    outcome = run_command(2, *words)[0]
    assert outcome.stdout == bytes(token for token in ids[0, 10:].tolist() if token != 256).decode(errors="replace"), (
        outcome.stderr
    )


def test_a_run_needs_its_origin_only_once_and_hands_on_its_files(corpus, tmp_path):
    origin, run = tmp_path / "origin", tmp_path / "run"
    saved("qwen3_moe", origin)
    with_tokenizer(origin)
    (origin / "chat_template.jinja").write_text("{{ messages }}")
    (origin / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    words = ["train", *KEYS.split(), f"checkpoint.init_from={origin}", f"data.paths=[{corpus}]", "train.steps=3"]
    assert "with the same function" in run_command(2, *words, f"run.dir={run}", "train.stop_at=2")[0].stdout
    assert (
        run_command(1, *words, f"run.dir={tmp_path / 'mhc'}", "residual=mhc")[0].stdout.count("another function") == 1
    )
    moved = origin.rename(tmp_path / "moved")
    (resumed,) = run_command(1, *words, f"run.dir={run}")
    assert resumed.code == 0 and "like_sum" not in resumed.stdout, resumed
    assert export(run, tmp_path / "out") == 0 and settings_in(tmp_path / "out")["attn_res_like_sum"]
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_text() == (moved / name).read_text()
    scores = [
        run_command(1, "eval", each, "--data", corpus, "--limit", 4, "--seq-len", 16, "--json")[0]
        for each in (run, tmp_path / "out")
    ]
    assert json.loads(scores[0].stdout)["loss"] == json.loads(scores[1].stdout)["loss"]
    # On its parent's own source, the run's child would go on in that epoch, and the export's child would start anew.
    assert main(["prepare", json.__file__, "--out", str(tmp_path / "new"), "--workers", "1"]) == 0
    words.append(f"data.paths=[{tmp_path / 'new'}]")
    for parent in (run, tmp_path / "out"):
        child = tmp_path / f"after-{parent.name}"
        assert run_command(1, *words, f"checkpoint.init_from={parent}", f"run.dir={child}")[0].code == 0
        assert (child / "pretrained" / "chat_template.jinja").exists()
    assert metrics_of(tmp_path / "after-run")[0]["loss"] == metrics_of(tmp_path / "after-out")[0]["loss"]

    edit_manifest(tmp_path / "after-run", lambda manifest: manifest.config["residual"].pop("like_sum"))  # as in 0.1
    assert (
        run_command(1, *words, f"checkpoint.init_from={run}", f"run.dir={tmp_path / 'after-run'}", "train.steps=4")[
            0
        ].code
        == 0
    )
    assert "like_sum: null" in (tmp_path / "after-run" / "config.yaml").read_text()

    tokenizer_with_merges(moved / "tokenizer.json")
    (moved / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    (refused,) = run_command(1, *words, f"checkpoint.init_from={moved}", f"run.dir={tmp_path / 'other'}")
    assert refused.code == 2 and "tokenizer bytes, which is not that of" in refused.stderr


def test_an_export_behaves_as_a_transformers_model(exports):
    folder = exports.root / "odd_block" / "export"
    model = AttnResForCausalLM.from_pretrained(folder)
    seen = model(TOKENS.tokens, output_hidden_states=True, output_router_logits=True)
    assert [each.shape for each in seen.router_logits] == [(64, 8)] * 3 and len(seen.hidden_states) == 4
    assert torch.equal(seen.hidden_states[0], model.get_input_embeddings()(TOKENS.tokens))
    assert torch.equal(seen.hidden_states[-1], AttnResModel.from_pretrained(folder)(TOKENS.tokens).last_hidden_state)
    assert torch.equal(model(TOKENS.tokens, return_dict=False)[0], seen.logits)
    calls = []
    model.train().model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    gradients = []
    for options in (None, {"use_reentrant": False}, {"use_reentrant": True}):
        if options:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
        model.zero_grad()
        model(TOKENS.tokens, labels=TOKENS.tokens).loss.backward()
        gradients.append({name: each.grad for name, each in model.named_parameters() if each.grad is not None})
        assert_close(gradients[-1], gradients[0], 1e-5)
    assert len(calls) == 5


def test_block_scaled_fp8_is_multiplied_out_and_the_extra_predictor_is_left(tmp_path):
    saved("deepseek_v3", tmp_path / "in")
    tensors, plain = load_file(tmp_path / "in" / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = torch.rand(-(-rows // 16), -(-columns // 12)) / 100 + 0.01
        spread = torch.kron(scales, torch.ones(16, 12))[:rows, :columns]
        tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = tensors[name].float() * spread
    save_file(
        {name: each for name, each in tensors.items() if "scale_inv" not in name} | plain,
        tmp_path / "in" / "model.safetensors",
    )
    (folder := tmp_path / "fp8").mkdir()
    tensors |= {
        "model.layers.3.enorm.weight": torch.ones(32),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3),
    }
    save_file(tensors, folder / "model.safetensors")
    quantized = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 12]}
    changes = {"model_type": "kimi_k2", "quantization_config": quantized, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(settings_in(tmp_path / "in") | changes))
    found, expected = in_one_rank(look, [(config_for(folder),), (config_for(tmp_path / "in"),)])
    assert torch.equal(found[2], expected[2])
    tensors.pop("model.layers.1.self_attn.o_proj.weight_scale_inv")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"o_proj\.weight_scale_inv"):
        ModelFolder(folder, config_for(folder))


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("llama", "mlp_bias", True),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_dropout", 0.1),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": "four"}),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 4, "llama_4_scaling_beta": 0.1}),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "auto_map", {"AutoModelForCausalLM": "mine.Mine"}),
        ("llama", "model_type", "gemma2"),
        ("mistral", "layer_types", ["full_attention"] * 3),
        ("qwen2", "layer_types", ["chunked_attention"] * 3),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("qwen3_moe", "mlp_only_layers", [1]),
        ("deepseek_v3", "v_head_dim", 4),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "topk_method", "greedy"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_by_name(variant, key, value):
    with pytest.raises(InputError, match=key):
        Description(Path(), family_model(variant).config.to_dict() | {key: value})


def test_plan_takes_an_architecture_without_weights_and_your_keys_win(tmp_path):
    family_model("deepseek_v3").config.save_pretrained(tmp_path)
    (tmp_path / "mine.yaml").write_text(f"defaults: [model: auto]\nmodel: {{source: {tmp_path}, norm_eps: 1.0e-5}}")
    model = load_config(["model.layers=5"], name=str(tmp_path / "mine.yaml")).model
    assert (model.layers, model.norm_eps, model.mla.q_rank, model.moe.groups) == (5, 1e-5, 20, 4)
    assert run_command(1, "plan", "--world", 2, "model=auto", f"checkpoint.init_from={tmp_path}")[0].code == 0
    for words, message in [(["model=auto"], "needs a Hugging Face name"), ([f"model.source={tmp_path}"], "only with")]:
        with pytest.raises(InputError, match=message):
            load_config(words)


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen3_30b_a3b", 30.5), ("moonlight_16b", 16.0), ("deepseek_v3", 671.0)]
)
def test_the_shipped_models_have_their_published_sizes(name, billions):
    costs = part_costs(load_config([f"model={name}", "residual=prenorm"]))
    assert round(sum(cost.parameters for cost in costs) / 1e9, 1) == billions


def test_a_sweep_resumes_without_its_source_and_an_export_keeps_the_balancing(corpus, tmp_path):
    saved("qwen3_moe", origin := tmp_path / "origin")
    words = [*KEYS.split(), f"checkpoint.init_from={origin}", f"data.paths=[{corpus}]", f"run.dir={tmp_path}/sweep"]
    words += ["train.steps=1", "residual=block,full"]
    assert run_command(1, "train", "--multirun", "--member=0", *words)[0].code == 0
    assert run_command(1, "train", "--multirun", "--member=1", *words)[0].code == 0
    origin.rename(tmp_path / "moved")
    first, _ = load_sweep(words, [], None)
    assert export(tmp_path / "sweep" / "block", tmp_path / "out") == 0
    assert load_config(["model=auto", f"model.source={tmp_path}/out"]).model.moe == first.model.moe
    assert first.model.moe.bias_rate == 0
