"""Vocabularies that come without a tokenizer.json, against the libraries that they were made for."""

import argparse
import inspect
import json
import random
from base64 import b64encode
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers

from attnres_train.data.convert_tokenizer import KIMI_PATTERN
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer import BYTE_SPELLINGS
from attnres_train.huggingface.tokenizer import tokenizer_files
from preparing import save

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]

LINES = [*inspect.getsource(argparse).splitlines()[:900], *["abc残差 残差abc 12345 addArgument"] * 30]
PIECES = [*"    \n\t=-1a", "  ", "the", "self", "残差", "abc", "addArgument", "12345", "'s", "ﬁ", "🙂", "[REF]"]
TEXTS = [*filter(None, LINES[::9]), *("".join(random.Random(n).choices(PIECES, k=1 + n % 20)) for n in range(300))]


def assert_gives_the_ids_of(encode, folder, texts=TEXTS):
    """So does its export, in transformers."""
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(folder)
    expected = list(map(encode, texts))
    assert list(map(tokenizer.ids_of, texts)) == expected
    for name, content in tokenizer_files(tokenizer, tokenizer.vocab_size).items():
        save(f"export/{name}", json.dumps(content))
    assert AutoTokenizer.from_pretrained("export")(texts).input_ids == [
        [*tokenizer.start_ids, *ids] for ids in expected
    ]
    return tokenizer


LIKE_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (LIKE_LLAMA | {"allow_whitespace_only_pieces": True}, None),
        (LIKE_LLAMA | {"user_defined_symbols": ["[REF]"]}, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        (LIKE_LLAMA | {"add_dummy_prefix": False}, {"tokenizer_class": "LlamaTokenizer"}),
        ({}, None),
    ],
)
def test_sentencepiece(options, settings):
    Path("model").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix="model/tokenizer",
        **{"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2, "num_threads": 1} | options,
    )
    if settings:
        save("model/tokenizer_config.json", json.dumps(settings))
    own = sentencepiece.SentencePieceProcessor(model_file="model/tokenizer.model")
    tokenizer = assert_gives_the_ids_of(own.encode, "model")
    assert (tokenizer.start_ids, tokenizer.eod_id) == ((own.bos_id(),), own.eos_id())
    assert tokenizer.decode(own.encode("a  残差")) == own.decode(own.encode("a  残差"))
    assert load_tokenizer("model/tokenizer.model").fingerprint == tokenizer.fingerprint


@pytest.fixture(scope="module")
def ranks():
    """Learned without any splitting, so that many tokens span the places where a pattern may split."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=BYTE_SPELLINGS, show_progress=False)
    learner.train_from_iterator(LINES, trainer)
    return {bytes(map(BYTE_SPELLINGS.index, token)): rank for token, rank in learner.get_vocab().items()}


@pytest.mark.parametrize("pattern", [None, r"\p{L}+|\p{N}|[^\p{L}\p{N}]+"], ids=["Kimi's", "its code's"])
def test_tiktoken(ranks, pattern):
    specials = {"[BOS]": 900, "[EOS]": 901, "<|im_end|>": 902, "[PAD]": 909}
    save("model/tiktoken.model", b"".join(b"%s %d\n" % (b64encode(token), rank) for token, rank in ranks.items()))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {number: {"content": token, "special": True} for token, number in specials.items()},
        "eos_token": "[EOS]",
    }
    save("model/tokenizer_config.json", json.dumps(settings))
    if pattern:
        save("model/tokenization_kimi.py", f"raise SystemExit\nclass T:\n  pat_str = '|'.join({pattern.split('|')!r})")
    own = tiktoken.Encoding("own", pat_str=pattern or KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    texts = [*TEXTS, "a<|im_end|> b[PAD]"]
    tokenizer = assert_gives_the_ids_of(lambda text: own.encode(text, allowed_special="all"), "model", texts)
    assert (tokenizer.vocab_size, tokenizer.eod_id, tokenizer.start_ids) == (910, 901, ())


def test_tekken(ranks):
    pattern = r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"
    vocabulary = [{"rank": rank, "token_bytes": b64encode(token).decode()} for token, rank in ranks.items()]
    config = {"pattern": pattern, "default_vocab_size": 830, "default_num_special_tokens": 30}
    save("model/tekken.json", json.dumps({"config": config, "vocab": sorted(vocabulary, key=lambda v: v["rank"])}))
    used = {token: rank for token, rank in ranks.items() if rank < 800}
    own = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=used, special_tokens={})
    tokenizer = assert_gives_the_ids_of(lambda text: [30 + rank for rank in own.encode(text)], "model")
    assert (tokenizer.vocab_size, tokenizer.start_ids, tokenizer.ids_of("[INST]</s>")) == (830, (1,), [3, 2])
