"""Models with AttnRes that Megatron-LM or transformers has trained, in our commands."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from attnres_train import add_attnres
from attnres_train.commands.main import main
from attnres_train.huggingface.megatron.checkpoint import MegatronCheckpoint, find_iteration
from attnres_train.huggingface.shipped.modeling_attnres import AttnResForCausalLM
from exported import export, exported_losses
from families import family_model
from ranks import run_command
from small import noise
from turns import only

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEGATRON = FIXTURES / "megatron_lm"  # an MoE that two ranks have saved, and Megatron-LM's own losses for it


def test_a_megatron_checkpoint_exports_as_the_same_function(tmp_path):
    dump = json.loads((MEGATRON / "losses.json").read_text())
    found = exported_losses(MEGATRON, tmp_path / "out", dump)
    torch.testing.assert_close(found, torch.tensor(dump["losses"]), atol=1e-5, rtol=0)


def change_arguments(monkeypatch, changes):
    arguments = MegatronCheckpoint(find_iteration(MEGATRON)).arguments() | changes
    monkeypatch.setattr(MegatronCheckpoint, "arguments", lambda _: arguments)


BY_LOGITS = {"score_function": "softmax", "enable_expert_bias": False, "topk": 2, "num_groups": 2, "group_topk": 1}
STRETCHED = {"use_rope_scaling": True, "rope_scaling_factor": 32.0}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"moe_router_{name}": value for name, value in BY_LOGITS.items()}, "moe_router_pre_softmax"),
        (STRETCHED, "ignores that and takes 8"),
        ({"spec": ["mine", "layer"]}, "spec="),
        ({"moe_router_force_load_balancing": True}, "moe_router_force_load_balancing"),
    ],
)
def test_megatrons_arguments_that_may_give_another_function_are_refused(changes, words, tmp_path, monkeypatch, capsys):
    change_arguments(monkeypatch, changes)
    assert export(MEGATRON, tmp_path / "out", "--tokenizer", "bytes") == 2
    assert words in capsys.readouterr().err


def test_rotary_positions_are_stretched_by_the_factor_that_megatrons_model_had(tmp_path, monkeypatch):
    change_arguments(monkeypatch, STRETCHED | {"attnres_rope_factor": 8.0})
    assert export(MEGATRON, tmp_path / "out", "--tokenizer", "bytes") == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rope_extension"]["factor"] == 8


@pytest.mark.parametrize("variant", only(["qwen3_moe"], ["llama", "qwen2", "qwen3_moe", "deepseek_v3"]))
def test_a_folder_of_a_converted_model_exports_as_the_same_function(variant, tmp_path):
    model = add_attnres(family_model(variant), 3)
    for name, parameter in model.model.layers[0].depth.named_parameters():
        parameter.data.add_(noise(name, parameter.shape), alpha=0.3)
    model.save_pretrained(tmp_path / "in")
    assert export(tmp_path / "in", tmp_path / "out", "--tokenizer", "bytes") == 0
    tokens = torch.arange(12).unsqueeze(0)
    found = AttnResForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(found, model(tokens).logits, atol=1e-5, rtol=0)


def test_a_run_starts_from_a_megatron_checkpoint_and_eval_and_generate_take_it(corpus, tmp_path):
    keys = (
        f"model=auto checkpoint.init_from={MEGATRON} data.paths=[{corpus}] run.dir={tmp_path} train.steps=1 optim.lr=0 "
        "model.moe.bias_rate=0 train.seq_len=16 train.global_batch=2 train.micro_batch=1 parallel.pp=2 eval.every=0 "
        "diagnostics.every=0 run.device=cpu wandb.mode=disabled"
    ).split()
    assert "residual.block_size=3" in run_command(2, "train", *keys)[0].stderr
    assert run_command(2, "train", *keys, "residual.block_size=3")[0].code == 0
    printed = [
        run_command(1, command, origin, "--tokenizer", "bytes", *words)[0].stdout
        for origin in (tmp_path, MEGATRON)
        for command, *words in [
            ("eval", "--data", corpus, "--limit", 2, "--seq-len", 16, "--batch", 1, "--json"),
            ("generate", "--prompt", "a", "--max-tokens", 4, "--temperature", 0),
        ]
    ]
    assert json.loads(printed[0])["loss"] == json.loads(printed[2])["loss"] and printed[1] == printed[3] != ""


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_megatrons_files_run_no_code_and_their_damage_is_named(tmp_path, capsys):
    (iteration,) = shutil.copytree(MEGATRON, tmp_path / "in").glob("iter_*")
    for path in [iteration / ".metadata", iteration / "common.pt", max(iteration.glob("*.distcp"))]:
        original = path.read_bytes()
        for content in (pickle.dumps(Trap(tmp_path / "sprung")), original[: len(original) // 2]):
            path.write_bytes(content)
            assert main(["export", str(iteration), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"]) == 2
            assert path.name in capsys.readouterr().err
        path.write_bytes(original)
    torch.save({"args": Trap(tmp_path / "sprung")}, iteration / "common.pt")
    assert main(["export", str(iteration), "--out", str(tmp_path / "out")]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_that_is_not_merged_is_refused(has_base, tmp_path, capsys):
    (folder := tmp_path / "in").mkdir()
    if has_base:
        family_model("llama").save_pretrained(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert export(folder, tmp_path / "out", "--tokenizer", "bytes") == 2
    assert "merge_and_unload" in capsys.readouterr().err


def test_a_folder_with_two_epsilons_is_refused(tmp_path, capsys):
    assert export(FIXTURES / "added_0.2" / "llama", tmp_path / "out", "--tokenizer", "bytes") == 2
    assert "epsilon of 1e-05" in capsys.readouterr().err
