"""`attnres export --for llama.cpp`, judged by the library that `make .venv/llama.cpp/built` builds."""

import os
import shutil
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from attnres_train.checkpoint.trained import Trained
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.serving.gguf import file as gguf_file
from attnres_train.serving.gguf.tokenizer import _SPLITTERS, tokenizer_keys
from exported import edit_manifest, export, tensors_in
from served import assert_decodes, error_of

BUILD = Path(sys.prefix, "llama.cpp")
SOURCE = Path(textwrap.__file__).read_text()
TEXTS = [SOURCE[:6000], "Héllo, WORLD's 1234567 残差连接 あ🙂!\r\n\n\tCamelCase  x_y/z isn't", "a"]


@pytest.fixture(scope="module")
def llama_cpp():
    if not (BUILD / "built").exists():
        pytest.skip("llama.cpp is not built: run `make .venv/llama.cpp/built`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "LLAMA_CPP_LIB_PATH", str(BUILD / "build" / "bin"))
        patch.syspath_prepend(BUILD)
        import llama_cpp
    return llama_cpp


def stepper(llama_cpp, folder):
    """Its cache is in float32 here, where by default it is in float16."""
    options = {"n_ctx": 64, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0, "verbose": False}
    model = llama_cpp.Llama(str(folder / "model.gguf"), logits_all=True, **options)

    def step(ids):
        model.eval(ids)
        return model.scores[model.n_tokens - len(ids) : model.n_tokens].copy()

    return step


def fields_of(folder):
    return {name: field.contents() for name, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture", "tolerance"),
    [
        *((name, "kimi-k3", 1e-5) for name in ("kimi", "k3", "kimi_groups", "kimi_dense")),
        ("kimi_usual_eps", "kimi-k3", 2e-3),  # it normalises KDA's keys with 1e-5, and training with 1e-6
        ("llama", "llama", 1e-5),
        ("scaled_llama", "llama", 1e-5),
        ("qwen3", "qwen3", 1e-5),
        ("twin", "glm4moe", 1e-5),
        ("deepseek", "deepseek2", 1e-5),
    ],
)
def test_prefill_and_cached_decoding_equal_trainings(llama_cpp, served, name, architecture, tolerance):
    ours = served(name, "llama.cpp")
    assert fields_of(ours.folder)["general.architecture"] == architecture
    assert_decodes(ours, stepper(llama_cpp, ours.folder), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "BF16"), ("q8_0", "Q8_0")])
def test_fewer_bits_stay_close(llama_cpp, served, dtype, stored):
    ours = served("aligned", "llama.cpp", dtype)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(ours.folder / "model.gguf").tensors}
    assert set(types.values()) == {"F32", stored}
    assert (types["blk.1.ffn_up_exps.weight"], types["blk.1.ffn_gate_inp.weight"]) == (stored, "F32")
    error = error_of(stepper(llama_cpp, ours.folder)(ours.tokens[0].tolist()), ours.logits[0])
    print(f"relative error: {error:.1e}")
    assert error < 0.1


def test_the_file_is_written_a_few_rows_at_a_time(served, tmp_path, monkeypatch, caplog):
    """This needs no build of llama.cpp."""
    ours = served("kimi", "transformers")
    monkeypatch.setattr(gguf_file, "_VALUES_AT_ONCE", 100)
    assert export(ours.run, tmp_path / "out", "--for", "llama.cpp") == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.gguf"]
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out" / "model.gguf").tensors}
    folder = tensors_in(ours.folder)
    experts = [folder[f"model.layers.2.block_sparse_moe.experts.{expert}.w3.weight"] for expert in range(8)]
    assert np.array_equal(stored["blk.2.ffn_up_exps.weight"], torch.stack(experts))
    assert np.array_equal(stored["output.weight"], folder["model.embed_tokens.weight"])
    score = folder["model.output_attn_res_proj.weight"][0] * folder["model.output_attn_res_norm.weight"]
    assert np.array_equal(stored["output_res_score.weight"], score)


def trained_byte_pairs(path, patterns, **options):
    tokenizer = tokenizers.Tokenizer(models.BPE(**options))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, special_tokens=["</s>", "<|turn|>"])
    tokenizer.train_from_iterator([SOURCE, *TEXTS[1:] * 50], trainer)
    tokenizer.save(str(path / "tokenizer.json"))
    return load_tokenizer(str(path / "tokenizer.json"))


def trained_sentencepiece(path, **options):
    import sentencepiece

    lines = iter([*SOURCE.splitlines(), *TEXTS[1:] * 50])
    with (path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=600, minloglevel=2, num_threads=1, **options
        )
    return load_tokenizer(str(path))


def vocabulary_in(llama_cpp, served, tokenizer, path):
    """Returns llama.cpp on a file with only the tokenizer, which may be larger than any model of these tests."""
    trained = Trained.at(str(served("llama", "transformers").run))
    trained.manifest.config["model"]["vocab_size"] = tokenizer.vocab_size + 3
    writer = gguf.GGUFWriter(path / "vocabulary.gguf", "llama")
    for key, value in tokenizer_keys(trained, tokenizer).items():
        gguf_file._add_key(writer, key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    return llama_cpp._internals.LlamaModel(path_model=str(path / "vocabulary.gguf"), params=options, verbose=False)


LLAMAS_SENTENCEPIECE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
MAKERS = {
    "bytes": lambda path: load_tokenizer("bytes"),
    **{
        name: lambda path, rules=rules: trained_byte_pairs(path, rules[0], ignore_merges=rules[1])
        for name, rules in _SPLITTERS.items()
    },
    "sentencepiece_bpe": lambda path: trained_sentencepiece(path, model_type="bpe", **LLAMAS_SENTENCEPIECE),
    "sentencepiece_unigram": lambda path: trained_sentencepiece(path, character_coverage=1.0),
    **{
        name: lambda path, name=name: load_tokenizer(name)
        for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_its_tokenizer_gives_the_ids_of_prepare(llama_cpp, served, name, tmp_path):
    tokenizer = MAKERS[name](tmp_path)
    theirs = vocabulary_in(llama_cpp, served, tokenizer, tmp_path)
    for text in TEXTS:
        ids = tokenizer.ids_of(text)
        assert theirs.tokenize(text.encode(), add_bos=True, special=True) == [*tokenizer.start_ids, *ids]
    if not tokenizer.alters_text:  # a short text, since the bindings drop any token of over 32 bytes
        assert theirs.detokenize(tokenizer.ids_of(TEXTS[1])).decode().lstrip(" ") == TEXTS[1]
    assert theirs.token_eos() == tokenizer.eod_id


@pytest.mark.slow
def test_it_has_the_template_and_stops_where_a_turn_ends(llama_cpp, served, tmp_path):
    tokenizer = trained_byte_pairs(tmp_path, _SPLITTERS["gpt-2"][0])
    template = "{% for message in messages %}{{ message.content }}<|turn|>{% endfor %}"
    theirs = vocabulary_in(llama_cpp, served, replace(tokenizer, chat_template=template, end_ids=(1,)), tmp_path)
    assert theirs.metadata()["tokenizer.chat_template"] == template
    assert [i for i in range(tokenizer.vocab_size) if llama_cpp.llama_vocab_is_eog(theirs.vocab, i)] == [0, 1]
    assert theirs.tokenize(b"a<|turn|>", add_bos=True, special=True) == tokenizer.ids_of("a<|turn|>")


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(False, use_regex=False)}, 2, "rules for splitting text"),
        ({"normalizer": normalizers.Lowercase()}, 2, "normalises or splits text"),
        ({"normalizer": normalizers.NFC()}, 0, "not in Unicode's normal form"),
    ],
)
def test_a_tokenizer_that_it_cannot_imitate_is_named(served, tmp_path, capsys, changes, code, message):
    run = shutil.copytree(served("llama", "transformers").run / "checkpoints", tmp_path / "run" / "checkpoints").parent
    edit_manifest(run, lambda manifest: manifest.data.clear())
    vocabulary = {token: i for i, token in enumerate(["</s>", "at", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("a", "t")]))
    for part, value in ({"pre_tokenizer": pre_tokenizers.ByteLevel(False)} | changes).items():
        setattr(tokenizer, part, value)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "mine.json"))
    assert export(run, tmp_path / "out", "--for", "llama.cpp", "--tokenizer", tmp_path / "mine.json") == code
    assert message in capsys.readouterr().err
    assert (tmp_path / "out").exists() == (code == 0)
