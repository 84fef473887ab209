"""The shipped code on transformers' interfaces, and in the libraries that fine-tune it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash

from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface.shipped.modeling_attnres import AttnResForCausalLM, AttnResForSequenceClassification
from exported import export, tensors_in
from served import LENGTH, PROMPT, error_of
from simulated_kernels import attend


def loaded(served, name, **options):
    ours = served(name, "transformers")
    return ours, AttnResForCausalLM.from_pretrained(ours.folder, **options)


def assert_generates(ours, model, **options):
    """From prompts of three lengths, padded on the left."""
    prompts = torch.stack([row[: PROMPT + 2].roll(2 - extra) for extra, row in enumerate(ours.tokens)])
    mask = torch.arange(PROMPT + 2) >= torch.tensor([[2], [1], [0]])
    new = LENGTH - PROMPT - 2
    made = model.generate(
        prompts, attention_mask=mask.long(), min_new_tokens=new, max_new_tokens=new, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip
    expected = torch.stack([row[PROMPT - 1 + extra :][:new] for extra, row in enumerate(ours.logits)])
    assert error_of(torch.stack(made.logits, dim=1), expected) < 1e-5


@pytest.mark.parametrize("name", ["moonlight", "mixed"])
@pytest.mark.parametrize(("attention", "experts"), [("eager", "eager"), ("sdpa", "grouped_mm")])
@torch.no_grad()
def test_each_implementation_and_cache_gives_trainings_logits(served, name, attention, experts):
    ours, model = loaded(served, name, attn_implementation=attention, experts_implementation=experts)
    assert error_of(model(ours.tokens).logits, ours.logits) < 1e-5
    assert_generates(ours, model)
    assert_generates(ours, model, cache_implementation="static")


@pytest.mark.slow
def test_the_command_that_export_prints_generates(served, tmp_path, capsys):
    assert export(served("default", "transformers").run, tmp_path / "my model") == 0
    _, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "code"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, *words], env=environment, stdin=subprocess.DEVNULL, text=True)
    assert re.search("generated_text.{4}Once upon.{4}", printed)


def flash_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size=(-1, -1), **unused):
    """It simulates the kernel, which needs a GPU."""
    assert causal and q.shape[-1] == v.shape[-1]
    parts = zip(
        *(x.tensor_split(cuts[1:-1].long()) for x, cuts in [(q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)]),
        strict=True,
    )
    return torch.cat([attend(*sequence, softmax_scale, window_size[0] + 1) for sequence in parts])


def flash_batch(q, k, v, softmax_scale, causal, window_size=(-1, -1), **unused):
    return torch.stack([attend(*sequence, softmax_scale, window_size[0] + 1) for sequence in zip(q, k, v, strict=True)])


@torch.no_grad()
def test_flash_attention_gets_padding_windows_and_packed_samples(served, monkeypatch):
    kernels = flash_batch, flash_varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    ours, model = loaded(served, "mixed")
    model.config._attn_implementation_internal = "flash_attention_2"
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *args: None)
    assert_generates(ours, model)
    packed = model(ours.tokens.view(1, -1), position_ids=torch.arange(LENGTH).repeat(1, 3)).logits
    assert error_of(packed.view_as(ours.logits), ours.logits) < 1e-5


@pytest.mark.slow
@torch.no_grad()
def test_decoding_with_a_static_cache_is_one_graph(served):
    ours, model = loaded(served, "default", experts_implementation="batched_mm")
    cache = transformers.StaticCache(config=model.config, max_cache_len=LENGTH)
    model(ours.tokens[:, :PROMPT], cache=cache)
    step = torch.compile(model, fullgraph=True, backend="eager")
    logits = [step(ours.tokens[:, i, None], cache=cache).logits for i in range(PROMPT, LENGTH)]
    assert error_of(torch.cat(logits, dim=1), ours.logits[:, PROMPT:]) < 1e-5


@torch.no_grad()
def test_the_arguments_of_forward_mean_what_they_do_in_llama(served):
    """Llama's own class and the shipped code get the same weights."""
    folder = served("llama", "transformers").folder
    llama = transformers.LlamaForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ours = served("llama", "sglang")
    model = AttnResForCausalLM.from_pretrained(ours.folder, attn_implementation="eager")
    ids = ours.tokens
    with_holes = (ids % 5 > 0) | (torch.arange(LENGTH) == 0)
    sees = (torch.rand(3, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) > 0.5) | torch.eye(
        LENGTH
    ).bool()
    for arguments in [
        {"attention_mask": with_holes.long(), "labels": ids},
        {"attention_mask": torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)},
        {"position_ids": 3 * torch.arange(LENGTH)[None]},
        {"input_ids": None, "inputs_embeds": torch.ones(1, 3, 48)},
        {"logits_to_keep": 2},
        {"logits_to_keep": torch.tensor([7, 0])},
        {"logits_to_keep": torch.tensor([[1], [2], [3]])},
        {"logits_to_keep": with_holes},
        {"labels": ids, "shift_labels": ids, "num_items_in_batch": 7},
        {"output_attentions": True, "output_hidden_states": True, "use_cache": False},
        {"output_hidden_states": [1, -1]},
    ]:
        found, expected = (dict(version(**{"input_ids": ids} | arguments)) for version in (model, llama))
        assert (found.pop("cache", None) is None) == (expected.pop("cache", None) is None)
        torch.testing.assert_close(
            found, expected, atol=1e-5, rtol=1e-5, msg=lambda text, given=arguments: f"{list(given)}: {text}"
        )
    with pytest.raises(ValueError, match="either input_ids or inputs_embeds"):
        model(ids, inputs_embeds=torch.ones(1, 3, 48))


def test_label_smoothing_predicts_the_next_token(served, tmp_path):
    ours, model = loaded(served, "default")
    arguments = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[])
    loss = transformers.Trainer(model, arguments).compute_loss(model, {"input_ids": ours.tokens, "labels": ours.tokens})
    expected = torch.nn.functional.cross_entropy(ours.logits[:, :-1].mT, ours.tokens[:, 1:], label_smoothing=0.1)
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_every_weight_gets_a_gradient_under_autocast_though_experts_are_idle(served, experts):
    """DDP waits for all of them."""
    ours, model = loaded(served, "mixed", experts_implementation=experts)
    with torch.autocast("cpu", torch.bfloat16):
        model.train()(ours.tokens[:1, :2], labels=ours.tokens[:1, :2]).loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_lora_on_all_linear_trains_the_experts_and_leaves_the_queries(served):
    ours, model = loaded(served, "default")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
    model = peft.get_peft_model(model, config)
    adapted = model(ours.tokens, labels=ours.tokens)
    adapted.loss.backward()
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert all(weight.grad.any() for weight in adapters.values())
    assert not [name for name in adapters if "_res_" in name]
    assert sum(".experts." in name for name in adapters) == 2 * 2 * 2  # layers, stacked matrices, factors
    assert error_of(model.merge_and_unload()(ours.tokens).logits.detach(), adapted.logits.detach()) < 1e-4


@torch.no_grad()
def test_a_reward_model_scores_each_rows_last_token(served):
    ours, language_model = loaded(served, "kimi")
    model = AttnResForSequenceClassification.from_pretrained(ours.folder, num_labels=1, pad_token_id=256)
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [5], [9]])
    scores = model(ours.tokens.masked_fill(~mask, 256), attention_mask=mask).logits
    last = language_model.model(ours.tokens).last_hidden_state[range(3), [-1, 4, 8]]
    torch.testing.assert_close(scores, model.score(last))
    assert scores.std() > 0


def test_the_end_token_of_bytes_can_be_appended_as_text(served):
    folder = served("default", "transformers").folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    assert tokenizer(f"a{tokenizer.eos_token}b{tokenizer.eos_token}").input_ids == [97, 256, 98, 256]
    assert load_tokenizer(str(folder)).fingerprint == load_tokenizer("bytes").fingerprint


@pytest.mark.slow
def test_trl_tunes_it_on_two_ranks_and_the_result_can_be_served(served, tmp_path, monkeypatch):
    folder = served("kimi", "transformers").folder
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "code"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).parent.parent / "trl_on_cpu.py"
    subprocess.run([*launcher, "--nproc-per-node=2", script, folder, tmp_path], check=True, timeout=280)
    before = tensors_in(folder)
    for method in ("sft", "dpo", "grpo", "reward"):
        first, second = (json.loads((tmp_path / f"{method}-{rank}.json").read_text()) for rank in range(2))
        assert first == second and first["world"] == 2
        after = tensors_in(tmp_path / method)
        for name in ("model.layers.1.mlp_res_proj.weight", "model.layers.0.self_attn.q_conv1d.weight"):
            assert after[name].isfinite().all() and not torch.equal(after[name], before[name]), (method, name)
    assert export(tmp_path / "sft", tmp_path / "gguf", "--for", "llama.cpp") == 0
