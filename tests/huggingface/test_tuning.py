"""An open base model that is tuned on chats, with new tokens: what its checkpoint, export and `generate` carry."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from attnres_train.data.tokenizer import BYTE_SPELLINGS
from chat_templates import LLAMA
from exported import export, settings_in, tensors_in
from preparing import jsonl, run, save, stored_ids
from ranks import outcome_of, run_ranks

pytestmark = [pytest.mark.timeout(200), pytest.mark.usefixtures("in_empty_folder")]

QUESTION = [{"role": "user", "content": "Hi."}]
CHAT = [*QUESTION, {"role": "assistant", "content": "Yo"}]
NEW_TOKENS = ["<|head|>", "<|body|>", "<|eot|>", "<|eom|>"]  # ids 259 to 262
KEYS = (
    "train model=auto residual=prenorm train.seq_len=48 train.global_batch=2 train.micro_batch=2 data.val_fraction=0 "
    "eval.every=0 diagnostics.every=0 optim.warmup_steps=1 run.device=cpu wandb.mode=disabled"
)


def save_tokenizer(folder, more_tokens=(), template=None):
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(BYTE_SPELLINGS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<stop>", *more_tokens])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    save(f"{folder}/tokenizer.json", tokenizer.to_str())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    save(f"{folder}/tokenizer_config.json", json.dumps(settings))
    if template:
        save(f"{folder}/chat_template.jinja", template.replace("\n", "\r\n").encode("utf-8-sig"))


def save_base(hidden=32):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=259, max_position_embeddings=777, bos_token_id=256, eos_token_id=257, **sizes)
    LlamaForCausalLM(config).save_pretrained("base")
    save_tokenizer("base")
    save("base/generation_config.json", '{"eos_token_id": [257, 258], "do_sample": true, "top_k": 7}')


def _commands(folder, lines):
    os.chdir(folder)
    return [outcome_of(line.split()) for line in lines]


def commands(*lines, ranks=1, code=0):
    outcomes = run_ranks(ranks, _commands, Path.cwd(), lines)[0]
    assert [outcome.code for outcome in outcomes] == [code] * len(lines), outcomes
    return outcomes


def assert_carries_the_base_models_settings(folder, ends):
    assert AutoTokenizer.from_pretrained(folder)("a").input_ids == [256, 97]
    generation = json.loads(Path(folder, "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["top_k"]) == (ends, 7)
    assert settings_in(Path(folder))["max_position_embeddings"] == 777


def test_a_linked_checkpoint_is_all_that_a_tuned_model_needs():
    save_base()
    save_tokenizer("chat", NEW_TOKENS, LLAMA)
    run(save("chats.jsonl", jsonl([CHAT] * 8, "messages")), out="chats", tokenizer="chat", workers=1)
    run(save("text.jsonl", jsonl(["plain words"] * 20)), out="text", tokenizer="chat", workers=1)
    shutil.rmtree("chat")
    tune = f"{KEYS} checkpoint.init_from=base data.paths=[chats] run.dir=run train.steps=60 optim.lr=0.02"
    assert "at least 263" in commands(tune, code=2)[0].stderr
    commands(f"{tune} model.vocab_size=264")
    shutil.copytree("run/checkpoints/step_00000060", "kept", copy_function=os.link)
    for folder in ("run", "base"):
        shutil.rmtree(folder)

    save("prompts.jsonl", json.dumps({"messages": QUESTION}))
    from_flag, from_file, *_ = commands(
        "generate kept --chat --prompt Hi. --temperature 0",
        "generate kept --prompt-file prompts.jsonl --temperature 0",
        f"{KEYS} checkpoint.init_from=kept data.paths=[text] run.dir=next train.steps=1 model.vocab_size=270",
        "export kept --out tuned",
        "export next --out continued",
    )
    assert from_flag.stdout == "Yo"
    assert json.loads(from_file.stdout) == {
        "prompt": QUESTION,
        "continuation": "Yo",
        "tokens": 2,
        "ending": "end_of_document",
    }
    for folder in ("tuned", "continued"):
        assert_carries_the_base_models_settings(folder, ends=[261, 262, 257, 258])
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(CHAT, return_dict=False) == stored_ids("chats")[0][:-1]
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained("tuned").generate(**prompt, max_new_tokens=9, do_sample=False)
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == "Yo<|eot|>"

    Path("kept/tokenizer.zip").unlink()
    assert "tokenizer.zip is missing" in commands("export kept --out other", code=2)[0].stderr


def test_an_odd_vocabulary_starts_under_tensor_parallelism_and_new_ids_get_the_mean_row():
    save_base()
    run(save("text.jsonl", jsonl(["plain words"] * 20)), out="text", tokenizer="base", workers=1)
    frozen = f"{KEYS} data.paths=[text] train.steps=1 optim.lr=1e-12 parallel.tp=2"
    commands(
        f"{frozen} checkpoint.init_from=base run.dir=run",
        f"{frozen} checkpoint.init_from=run run.dir=next model.vocab_size=600",
        ranks=2,
    )
    base = tensors_in(Path("base"))
    for name, rows in [("run", 260), ("next", 600)]:
        assert export(name, f"{name}-export") == 0
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            expected = torch.cat([base[key], base[key].mean(0).expand(rows - 259, -1)])
            torch.testing.assert_close(tensors_in(Path(f"{name}-export"))[key], expected, rtol=0, atol=1e-8)

    words = "--prompt abc --temperature 0 --max-tokens 12"
    ours = commands(f"generate base {words}", f"generate run {words}")
    tokenizer = AutoTokenizer.from_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base")
    ids = model.generate(**tokenizer("abc", return_tensors="pt"), max_new_tokens=12, do_sample=False)[0, 4:].tolist()
    assert [outcome.stdout for outcome in ours] == [tokenizer.decode([n for n in ids if n not in (257, 258)])] * 2


def test_a_tuned_run_of_release_0_2_exports_and_its_next_checkpoint_is_complete():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tuned_0.2", ".", dirs_exist_ok=True)
    commands("export run --out before", "train -cn run/config.yaml train.stop_at=null wandb.mode=disabled")
    shutil.move("run/checkpoints/step_00000002", "kept")
    shutil.rmtree("run")
    assert export("kept", "after") == 0
    for folder in ("before", "after"):
        assert_carries_the_base_models_settings(folder, ends=[257, 258])
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(CHAT, return_dict=False) == stored_ids("chats")[0][:-1]
