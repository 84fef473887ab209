"""What `plan`, `train` and `export` say about the engines, before and after a run."""

import json
import random
import shlex
from pathlib import Path

import pytest

from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.serving.advice import describe_engines, engine_refusals, route_for
from attnres_train.serving.engines import ENGINES
from attnres_train.serving.route import Served
from exported import changed, export, settings_in, tensors_in
from served import config_of
from small import assert_close

CHOICES = [
    [f"model.attention=[{kinds}]" for kinds in ("gqa", "mla", "kda,mla", "kda", "swa,gqa", "kda,gqa")],
    ["", "", "", "model.last_attention=swa"],
    ["residual.name=block", "residual.block_size=2", "residual.name=full", "residual.name=prenorm"],
    ["", "residual.like_sum=true"],
    ["", "model.mla.rope=true"],
    ["", "model.head_dim=128", "model.head_dim=256"],
    ["", "model.moe.experts=0", "model.moe.score=softmax", "model.moe.groups=2"],
    ["", "model.layers=40"],
    ["", "", "", "residual.heads=2", "model.rope_scaling.rope_type=linear model.rope_scaling.factor=2"],
]


def suggested(reason):
    return " ".join(shlex.split(reason.partition("It would with ")[2]))


def test_every_suggested_change_opens_its_engine():
    draws = random.Random(0)
    refused = set()
    for _ in range(30):
        config = config_of("default", " ".join(map(draws.choice, CHOICES)))
        for engine, reason in engine_refusals(config).items():
            if reason:
                refused.add(engine)
                assert suggested(reason), reason
                after = changed(config, suggested(reason))
                assert route_for(engine, Served(after.model, after.residual, True)), reason
                assert (after.residual.name == "prenorm") == (config.residual.name == "prenorm")
    assert refused == set(ENGINES)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ("model=tiny", {"llama.cpp": "model.attention=[kda,mla]"}),
        ("model=tiny residual=prenorm", {}),
        ("model=paper_48b residual.block_size=6", {"sglang": "model.hidden=2048"}),
        (
            "model=paper_48b model.hidden=2048 residual=full",
            {
                "sglang": "residual.name=block residual.block_size=4",
                "llama.cpp": "residual.name=block residual.block_size=2",
            },
        ),
        (
            "model=moonlight_16b residual.like_sum=true",
            {"llama.cpp": "model.mla.rope=false residual.like_sum=false model.attention=[kda,mla]"},
        ),
        (
            "model=tiny_hybrid residual=mhc model.head_dim=128 model.hidden=1024 model.mla.kv_rank=512 "
            "model.mla.shared_key_dim=64",
            dict.fromkeys(ENGINES, "residual.name=block"),
        ),
    ],
)
def test_the_presets_get_the_smallest_change(keys, changes):
    refusals = engine_refusals(load_config(keys.split()))
    assert list(refusals) == ["transformers", "vllm", "sglang", "mlx", "llama.cpp"]
    assert {engine: suggested(reason) for engine, reason in refusals.items() if reason} == changes


def test_plan_and_check_name_the_engines(train_words, capsys):
    assert main(["plan", "model=tiny", "--world", "1", "--json"]) == 0
    engines = json.loads(capsys.readouterr().out)["engines"]
    assert [engine for engine, reason in engines.items() if reason is None] == ["transformers", "vllm", "sglang", "mlx"]
    assert main(["plan", "model=tiny", "--world", "1"]) == 0
    assert describe_engines(engines) in capsys.readouterr().out
    assert main([*train_words(), "--check"]) == 0
    assert "llama.cpp cannot: its Kimi class has no GQA" in capsys.readouterr().err


def test_a_runs_first_lines_name_them(train):
    printed = train(1, "train.steps=2 eval.every=0 diagnostics.every=0").stdout
    assert printed.index("Engines: transformers, vllm, sglang, mlx can serve it") < printed.index("Layout:")


def test_export_refuses_what_an_engine_would_get_wrong(served, tmp_path, capsys):
    run = served("kimi", "mlx").run
    for flags, messages in {
        "--for sglang": ["no multiple of 1,024", "model.hidden=1024", "exported for: transformers, mlx, llama.cpp."],
        "--for vllm": ["model.head_dim=32"],
        "--for mlx --dtype q8_0": ["format of llama.cpp"],
    }.items():
        assert export(run, tmp_path / "out", *flags.split()) == 2
        error = capsys.readouterr().err
        assert all(message in error for message in messages), error
        assert not list(tmp_path.iterdir())


def test_a_folder_can_be_exported_again_unless_it_is_one_engines(served, tmp_path, capsys):
    """That is how a model gets to an engine after fine-tuning in transformers."""
    direct = served("kimi", "mlx").folder
    out = tmp_path / "for mlx"
    assert export(served("kimi", "transformers").folder, out, "--for", "mlx") == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == ["mlx_lm.server", "--model", str(out)]
    ours, again = tensors_in(direct), tensors_in(out)
    assert_close({name: again[name] for name in ours}, ours, 0)
    assert settings_in(out)["eos_token_id"] == 256
    assert export(direct, tmp_path / "back") == 2
    assert "was rewritten for mlx" in capsys.readouterr().err


def test_a_model_with_your_own_classes_has_no_engine(monkeypatch):
    examples = Path(__file__).parents[2] / "examples" / "extending"
    monkeypatch.syspath_prepend(examples)
    refusals = engine_refusals(load_config(name=str(examples / "mine.yaml")))
    assert all("no code for your own" in reason for reason in refusals.values())
    assert describe_engines(refusals).startswith("Engines: none can serve it, since an export has no code")


def test_vllms_command_listens_only_on_this_machine(served, tmp_path, capsys):
    assert export(served("default", "transformers").run, tmp_path / "out", "--for", "vllm") == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words == ["vllm", "serve", str(tmp_path / "out"), "--host", "127.0.0.1", "--trust-remote-code"]
