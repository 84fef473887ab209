"""One tokenizer, known by its content, from `prepare` to `export`."""

import json
import os
import string
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.checkpoint.trained import Trained
from attnres_train.commands.main import main
from attnres_train.config.typed import as_plain
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer import BYTE_SPELLINGS
from attnres_train.data.tokenizer_files import as_json, write_folder
from attnres_train.huggingface.tokenizer import keeping_its_rules, tokenizer_files
from attnres_train.training.sources import open_corpus
from preparing import jsonl, run, save, stored_ids
from ranks import outcome_of, run_ranks
from small import SMALL, small_config

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]

LETTERS = string.ascii_lowercase + "., "
LOWER = jsonl([f"the {word} rest, near two barns." for word in ("geese", "fields", "river") * 9])


def saved(name, tokenizer, **settings):
    save(f"{name}/tokenizer.json", tokenizer.to_str())
    if settings:
        save(f"{name}/tokenizer_config.json", json.dumps(settings))
    return name


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def letters(name, alphabet=LETTERS, merges=()):
    tokenizer = Tokenizer(models.BPE(numbered([*alphabet, *map("".join, merges)]), list(merges)))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return saved(name, tokenizer)


def single_digits(adds_space=False):
    """GPT-2's class would merge its digits."""
    tokenizer = Tokenizer(models.BPE(numbered([*BYTE_SPELLINGS, "20", "26"]), [("2", "0"), ("2", "6")]))
    steps = [pre_tokenizers.ByteLevel(adds_space), pre_tokenizers.Digits(individual_digits=True)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_tokens(["été"])
    return saved("digits", tokenizer, tokenizer_class="GPT2Tokenizer", eos_token="<|endoftext|>")


def sentencepiece():
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE(numbered([*specials, "▁", *LETTERS[:-1]]), [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken(token, normalized=True, special=True) for token in specials])
    return saved("pieces", tokenizer)


def as_release_0_1(prefix):
    metadata = json.loads(Path(f"{prefix}.meta.json").read_text())
    del metadata["tokenizer_fingerprint"]
    save(f"{prefix}.meta.json", json.dumps(metadata))


def exported(tokenizer):
    from transformers import AutoTokenizer

    for name, content in tokenizer_files(tokenizer, tokenizer.vocab_size).items():
        save(f"export/{name}", json.dumps(content))
    return AutoTokenizer.from_pretrained("export")


def test_the_rules_are_those_of_tokenizer_json_and_not_of_the_class():
    run(save("year.jsonl", jsonl(["2026"])), tokenizer=single_digits(), workers=1)
    assert stored_ids() == [[*b"2026", 258]]
    assert exported(load_tokenizer("digits"))("2026")["input_ids"] == list(b"2026")
    assert load_tokenizer("digits", by_class=True).ids_of("2026") == [256, 257]


@pytest.mark.parametrize(("end", "is_added"), [("</s>", False), ("</s>", True), ("\n", False)])
def test_an_export_finds_an_end_token_that_is_not_special_where_a_trainer_appends_it(end, is_added):
    import tokenizers

    vocabulary = {token: number for number, token in enumerate([*"ab</s>\n", "</s>", "b\n"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("b", "\n")]))
    backend.add_tokens([end] * is_added)
    save("plain/tokenizer.json", backend.to_str())
    save("plain/tokenizer_config.json", json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}))
    tokenizer = load_tokenizer("plain")
    loaded = exported(tokenizer)
    assert loaded("ba" + loaded.eos_token).input_ids == tokenizer.encode([b"ba"]).ids.tolist()
    assert loaded("ab\na").input_ids == tokenizer.ids_of("ab\na") == [0, 8, 0]
    assert load_tokenizer("export").fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("trusts_code", [False, True])
def test_an_export_of_the_qwen2_family_keeps_the_rules_of_another_tokenizer(trusts_code, monkeypatch, tmp_path):
    from transformers import AutoTokenizer, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    tokenizer = load_tokenizer(sentencepiece())
    files = {name: as_json(content) for name, content in tokenizer_files(tokenizer, tokenizer.vocab_size).items()}
    write_folder(keeping_its_rules(files, "qwen2") | {"config.json": b'{"model_type": "qwen2"}'}, Path("export"))
    loaded = AutoTokenizer.from_pretrained("export", **({"trust_remote_code": True} if trusts_code else {}))
    assert loaded("a b.").input_ids == tokenizer.ids_of("a b.") == load_tokenizer("export").ids_of("a b.")


def test_an_empty_chat_template_is_refused():
    save(f"{letters('letters')}/chat_template.jinja", "\n")
    with pytest.raises(InputError, match=r"chat_template\.jinja is empty"):
        load_tokenizer("letters")


@pytest.mark.parametrize("make", [sentencepiece, single_digits, lambda: "bytes"])
def test_an_exported_tokenizer_is_the_trained_one(make):
    tokenizer = load_tokenizer(make())
    loaded = exported(tokenizer)
    assert (loaded.eos_token_id, len(loaded)) == (tokenizer.eod_id, tokenizer.vocab_size)
    assert loaded("a b.")["input_ids"] == tokenizer.ids_of("a b.")
    assert load_tokenizer("export").fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("make", [lambda: letters("letters"), sentencepiece], ids=["dropped", "unknown"])
def test_lost_text_is_refused_unless_it_is_accepted(make, capsys):
    save("mixed.jsonl", jsonl(["plain words", "a café", "数据"]))
    with pytest.raises(InputError, match=r"mixed.jsonl, line 2: .* 'é' \(U\+00E9\).*--allow-lost-text"):
        run("mixed.jsonl", tokenizer=make(), workers=1)
    assert not Path("out.bin").exists()
    assert run("mixed.jsonl", tokenizer=make(), workers=1, allow_lost_text=True).documents == 3
    assert "lost text in 2 documents, such as mixed.jsonl, line 2" in capsys.readouterr().err


def test_a_special_token_in_the_text_is_no_loss():
    assert not load_tokenizer(letters("letters")).encode([b"a<|endoftext|>b"]).lost


@pytest.mark.parametrize("make", [sentencepiece, single_digits, lambda: single_digits(adds_space=True)])
def test_scored_tokens_count_exactly_their_texts_bytes(make):
    tokenizer = load_tokenizer(make())
    texts = ["a", "two  words ", "a", "plain."] + ["naïve 残差 🙂 \ufffd"] * (tokenizer.vocab_size > 256)
    ids = tokenizer.encode([text.encode() for text in texts]).ids
    assert tokenizer.text_bytes(np.roll(ids, 1), ids) == len("".join(texts).encode())
    assert not tokenizer.alters_text


def test_bytes_are_unknown_where_the_text_is():
    tokenizer = load_tokenizer(sentencepiece())
    ids = tokenizer.encode(["café".encode()]).ids
    assert np.isnan(tokenizer.text_bytes(np.roll(ids, 1), ids))


@pytest.mark.parametrize("release", ["this", "0.1"])
def test_a_mixture_has_one_tokenizer(release):
    save("lower.jsonl", LOWER)
    tokenizers = {"a": letters("a-t"), "copy": letters("copy-t"), "other": letters("other-t", LETTERS[::-1])}
    for prefix, tokenizer in tokenizers.items():
        run("lower.jsonl", out=prefix, tokenizer=tokenizer, workers=1)
        if release == "0.1":
            as_release_0_1(prefix)
    open_corpus(small_config("data.paths=[a,copy]"))
    with pytest.raises(InputError, match=r"a-t, but other with .*other-t: their ids stand for different text"):
        open_corpus(small_config("data.paths=[a,other]"))


def test_other_merges_make_another_tokenizer():
    merges = [("a", "b"), ("b", "c")]
    one, other = (
        Tokenizer(models.BPE(numbered(["</s>", *"abc", "ab", "bc"]), each)) for each in (merges, merges[::-1])
    )
    assert load_tokenizer(saved("one", one)).fingerprint != load_tokenizer(saved("other", other)).fingerprint


def commands_in(folder, lines):
    os.chdir(folder)
    return [outcome_of(line.split()) for line in lines]


def test_a_run_refuses_another_tokenizer_of_its_size(tmp_path):
    save("lower.jsonl", LOWER)
    run("lower.jsonl", out="a", tokenizer=letters("a-t"), workers=1)
    run("lower.jsonl", out="other", tokenizer=letters("other-t", LETTERS[::-1]), workers=1)
    train = f"train {SMALL} train.steps=1 diagnostics.every=0 eval.batches=1"
    lines = [
        f"{train} data.paths=[a] run.dir=run",
        "generate run --prompt aé --max-tokens 1",
        "eval run --data other",
        "export run --out export --tokenizer other-t",
        "generate run --prompt a --tokenizer other-t",
        f"{train} data.paths=[other] run.dir=next checkpoint.init_from=run",
    ]
    ((trained, generated, *refused),) = run_ranks(1, commands_in, tmp_path, lines)
    assert (trained.code, generated.code) == (0, 0)
    assert "no token for 'é'" in generated.stdout + generated.stderr
    assert [(each.code, "stand for different text" in each.stderr) for each in refused] == [(2, True)] * 4
    letters("a-t", LETTERS[::-1])  # the file changes under its name
    assert main(["export", "run", "--out", "export", "--tokenizer", "a-t"]) == 2
    assert main(["export", "run", "--out", "export"]) == 0
    assert load_tokenizer("export").ids_of("abc") == [0, 1, 2]


def test_a_run_of_the_first_release_goes_on_with_the_rules_that_made_its_data():
    tokenizer = load_tokenizer(single_digits(), by_class=True)
    metadata = {"tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size, "eod_id": tokenizer.eod_id}
    manifest = Manifest(Progress(), as_plain(small_config()), [{"metadata": [metadata]}], [])
    assert Trained(Path("run"), manifest).tokenizer(None).ids_of("2026") == [256, 257]
