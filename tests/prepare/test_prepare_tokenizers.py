"""Hugging Face tokenizers, as `attnres prepare` uses them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.load_tokenizer import load_tokenizer
from preparing import assert_megatron_writes_the_same, jsonl, run, save, stored_ids

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]


def word_tokenizer(vocabulary):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.mark.parametrize(("largest", "dtype"), [(65_535, np.uint16), (65_536, np.int32), (70_000, np.int32)])
def test_large_ids_are_stored_exactly(largest, dtype):
    ids = [number for number in (1, 65_535, 65_536, 70_000) if number <= largest]
    word_tokenizer({"</s>": 0} | {f"w{number}": number for number in range(1, largest + 1)}).save("t.json")
    metadata = run(save("a.txt", " ".join(f"w{number}" for number in ids)), tokenizer="t.json")
    assert stored_ids() == [[*ids, 0]]
    assert (metadata.vocab_size, metadata.max_token_id) == (largest + 1, largest)
    assert_megatron_writes_the_same("out", [[*ids, 0]], dtype)


@pytest.mark.parametrize("path", ["saved", "saved/tokenizer.json"])
def test_saved_settings_choose_the_end_but_never_cut_pad_or_add(path):
    from transformers import PreTrainedTokenizerFast

    backend = word_tokenizer({"<pad>": 0, "<s>": 1, "</s>": 2, "<end>": 3, "a": 4, "b": 5, "unused": 6})
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    backend.enable_truncation(3)
    backend.enable_padding(length=8, pad_token="<pad>")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained("saved")
    metadata = run(save("a.jsonl", jsonl(["a b a b a", "b"])), tokenizer=path)
    assert stored_ids() == [[4, 5, 4, 5, 4, 3], [5, 3]]
    assert (metadata.tokenizer, metadata.vocab_size, metadata.max_token_id) == (str(Path.cwd() / path), 7, 5)


@pytest.mark.parametrize(("split", "expected"), [(False, [1, 0, 1, 0]), (True, [2, 0])])
def test_special_tokens_in_the_text_follow_the_saved_setting(split, expected):
    from transformers import PreTrainedTokenizerFast

    backend = word_tokenizer({"</s>": 0, "a": 1, "<unk>": 2})
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", split_special_tokens=split)
    saved.save_pretrained("saved")
    run(save("a.txt", "a</s>a"), tokenizer="saved", allow_lost_text=split)
    assert stored_ids() == [expected]


def test_merge_dropout_is_turned_off():
    model = tokenizers.models.BPE({"</s>": 0, "a": 1, "aa": 2}, [("a", "a")], dropout=0.9)
    tokenizers.Tokenizer(model).save("t.json")
    assert load_tokenizer("t.json").encode([b"aa" * 50]).ids.tolist() == [2] * 50 + [0]


def test_code_that_comes_with_a_tokenizer_is_not_run():
    save("saved/custom.py", f"open({str(Path.cwd() / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    save("saved/tokenizer_config.json", json.dumps(settings))
    with pytest.raises(InputError, match="never run"):
        load_tokenizer("saved")
    assert not Path("ran").exists()


def test_unusable_tokenizers(monkeypatch):
    with pytest.raises(InputError, match=r"\./absent: no such file"):
        load_tokenizer("./absent")
    with pytest.raises(InputError, match=r"cannot load --tokenizer broken\.json"):
        load_tokenizer(save("broken.json", "{"))
    save("model/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="cannot load --tokenizer model"):
        load_tokenizer("model")
    word_tokenizer({"a": 0}).save("endless.json")
    with pytest.raises(InputError, match=r"no end-of-document token.*Set eos_token"):
        load_tokenizer("endless.json")
    word_tokenizer({"a": 0, "</s>": 1}).save("small.json")
    with pytest.raises(InputError, match=r"tokenizer failed on a\.txt"):
        run(save("a.txt", "unknown"), tokenizer="small.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="hf extra"):
        load_tokenizer("model")
