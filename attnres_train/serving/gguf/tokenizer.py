"""A tokenizer as the keys of a GGUF file.

llama.cpp does not read rules for splitting text. It has a list of them by name, so we look for one that splits as ours.
"""

import json
import logging
import random
import re
from base64 import b64decode
from collections.abc import Iterator
from functools import cache
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import Regex, normalizers, pre_tokenizers

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.trained import Trained
from attnres_train.data.convert_tokenizer import KIMI_PATTERN
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import DEFINITION, GENERATION
from attnres_train.huggingface.tokenizer import tokenizer_files

_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = _GPT4O.replace(f"{_ENDINGS}?", "").replace("{1,3}", "")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# By llama.cpp's names: the patterns, applied in turn, and whether a word that is a token is taken without merges.
_SPLITTERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((r"\p{N}", _GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "dbrx": ((_LLAMA3,), False),
    "qwen2": ((_QWEN2,), False),
    "qwen35": ((_QWEN35,), False),
    "deepseek-v3": (_DEEPSEEK, False),
    "gpt-4o": ((_GPT4O,), False),
    "inkling2": ((_GPT4O,), True),
    "tekken": ((_TEKKEN,), True),
    "kimi-k2": ((KIMI_PATTERN,), False),
}
_PLAIN = "The cat, whose name is McTavish, isn't 12345 days old."
_UNUSUAL = {
    "that begins with a space": " one",
    "with runs of spaces, tabs or line breaks": "one  two\n\n\tthree \n",
    "that is not in Unicode's normal form": "cafe\u0301 \ufb01 \uff21",
}

log = logging.getLogger(__name__)


def tokenizer_keys(trained: Trained, tokenizer: Tokenizer) -> dict[str, Any]:
    """Raises InputError if llama.cpp would give plain text other ids, and warns of any rarer text for which it does."""
    size = trained.config.model.vocab_size
    files = tokenizer_files(tokenizer, size)
    definition = files[DEFINITION]
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    kind = definition["model"]["type"]
    spellings = {number: token for token, number in backend.get_vocab().items()}
    tokens = [spellings.get(number, f"[PAD{number}]") for number in range(size)]
    if kind == "BPE" and "ByteLevel" in _types(definition["pre_tokenizer"]):
        keys, imitation = _byte_level(tokenizer, definition, backend)
    elif kind in ("BPE", "Unigram"):
        keys, imitation = _sentencepiece(definition, backend, tokens)
    else:
        raise _refusal(tokenizer, f"it is of the kind {kind}")
    _compare(tokenizer, backend, imitation)

    keys |= {"tokens": tokens, "token_type": _token_types(definition, tokens, set(spellings))}
    keys |= _special_ids(tokenizer) | {"add_eos_token": False, "clean_spaces": False}
    if suppressed := files[GENERATION].get("suppress_tokens"):
        keys["suppress_tokens"] = suppressed
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer)


def _byte_level(
    tokenizer: Tokenizer, definition: dict[str, Any], backend: tokenizers.Tokenizer
) -> tuple[dict[str, Any], tokenizers.Tokenizer]:
    """Returns the keys, and a tokenizer that does what llama.cpp will do with them."""
    model = definition["model"]
    imitation = tokenizers.Tokenizer.from_str(json.dumps(definition | {"normalizer": None}))
    if not model["merges"]:  # then no splitting matters, and only under this name may the merges be missing
        return {"model": "gpt2", "pre": "kimi-k2"}, imitation
    pieces = backend.pre_tokenizer.pre_tokenize_str(_probe())
    names = [
        name for name, (patterns, _) in _SPLITTERS.items() if _splitter(patterns).pre_tokenize_str(_probe()) == pieces
    ]
    if not names:
        raise _refusal(tokenizer, f"its rules for splitting text are not among llama.cpp's {', '.join(_SPLITTERS)}")
    takes_words = bool(model.get("ignore_merges"))
    name = min(names, key=lambda name: _SPLITTERS[name][1] != takes_words)
    if _SPLITTERS[name][1] != takes_words:
        merging = tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model | {"ignore_merges": False}}))
        words = model["vocab"].keys() - {token["content"] for token in definition["added_tokens"]}
        if unreached := sum(len(merging.model.tokenize(word)) > 1 for word in words):
            _warn(f"with one of the {unreached} words that are tokens, but that no merges lead to")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges}, imitation


def _splitter(patterns: tuple[str, ...]) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@cache
def _probe() -> str:
    """Every kind of character that such rules tell apart, next to every other."""
    parts = [*"aBéÉ\u0301残あ٣7/.-_($€🙂\t\r\n\xa0", " ", " ", "  ", "word", "Word", "WORD", "12345", "'s", "'LL", "'"]
    return "".join(random.Random(0).choices(parts, k=6000))


def _sentencepiece(
    definition: dict[str, Any], backend: tokenizers.Tokenizer, tokens: list[str]
) -> tuple[dict[str, Any], tokenizers.Tokenizer]:
    """llama.cpp has SentencePiece's BPE as `llama`, and its Unigram, with the normalisation, as `t5`."""
    model = definition["model"]
    has_prefix = backend.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE)
    keys: dict[str, Any] = {"add_space_prefix": has_prefix}
    steps: list[Any] = []
    if model["type"] == "BPE":
        scores: dict[str, float] = {}
        for rank, merge in enumerate(model["merges"]):
            scores.setdefault(merge.replace(" ", "") if isinstance(merge, str) else "".join(merge), -float(rank))
        keys |= {"model": "llama", "scores": [scores.get(token, -1e9) for token in tokens]}
        unknown = model["vocab"].get(model["unk_token"])
    else:
        scores = dict(model["vocab"])
        drops_spaces = len({tuple(backend.encode(text, add_special_tokens=False).ids) for text in ("a a", "a  a")}) == 1
        keys |= {"model": "t5", "scores": [float(scores.get(token, 0)) for token in tokens]}
        keys["remove_extra_whitespaces"] = drops_spaces
        for step in _steps(definition["normalizer"]):
            if step["type"] == "Precompiled":
                keys["precompiled_charsmap"] = b64decode(step["precompiled_charsmap"])
                steps.append(normalizers.Precompiled(keys["precompiled_charsmap"]))
        if drops_spaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        unknown = model["unk_id"]
    if (model["type"] == "BPE") != bool(model.get("byte_fallback")):  # its BPE always falls back, its Unigram never
        _warn("with a character that has no token of its own")
    if unknown is not None:
        keys["unknown_token_id"] = unknown
    imitation = tokenizers.Tokenizer.from_str(json.dumps(definition | {"pre_tokenizer": None}))
    steps += [normalizers.Prepend(_SPACE)] if has_prefix else []
    imitation.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    return keys, imitation


def _compare(tokenizer: Tokenizer, backend: tokenizers.Tokenizer, imitation: tokenizers.Tokenizer) -> None:
    def differs(text: str) -> bool:
        ours, theirs = (version.encode(text, add_special_tokens=False).ids for version in (backend, imitation))
        return bool(ours != theirs)

    if differs(_PLAIN):
        raise _refusal(tokenizer, "it normalises or splits text in a way that llama.cpp does not")
    after_special = {"that follows a special token": f"{backend.id_to_token(tokenizer.eod_id)}one"}
    for kind, text in (_UNUSUAL | after_special).items():
        if differs(text):
            _warn(kind)


def _token_types(definition: dict[str, Any], tokens: list[str], used: set[int]) -> list[int]:
    model = definition["model"]
    types = [TokenType.NORMAL if number in used else TokenType.UNUSED for number in range(len(tokens))]
    for number, token in enumerate(tokens) if model.get("byte_fallback") else ():
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[number] = TokenType.BYTE
    for added in definition["added_tokens"]:
        is_unknown = added["content"] == model.get("unk_token") or added["id"] == model.get("unk_id")
        special = TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        types[added["id"]] = special if added["special"] else TokenType.USER_DEFINED
    return list(map(int, types))


def _special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """A template's `eos_token` is the end of a document, as in training. llama.cpp stops at two more."""
    if len(tokenizer.start_ids) > 1:
        raise _refusal(tokenizer, "it puts more than one token ahead of a text")
    named_start = tokenizer.vocabulary.get(str(tokenizer.special_tokens.get("bos_token")), tokenizer.eod_id)
    ends = [number for number in tokenizer.end_ids if number != tokenizer.eod_id]
    if len(ends) > 2:
        log.warning(
            f"warning: GGUF has room for three end tokens. Give llama.cpp {tokenizer.decode(ends[2:])} as stops."
        )
    return {
        "bos_token_id": (*tokenizer.start_ids, named_start)[0],
        "add_bos_token": bool(tokenizer.start_ids),
        "eos_token_id": tokenizer.eod_id,
        **dict(zip(["eot_token_id", "eom_token_id"], ends, strict=False)),
    }


def _templates(tokenizer: Tokenizer) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    keys: dict[str, Any] = {f"tokenizer.chat_template.{name}".removesuffix(".default"): named[name] for name in named}
    others = [name for name in named if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})


def _steps(rule: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yields the steps of a normalizer or a pre-tokenizer, which may be nested sequences."""
    if rule and rule["type"] == "Sequence":
        for step in rule.get("normalizers") or rule.get("pretokenizers") or ():
            yield from _steps(step)
    elif rule:
        yield rule


def _types(rule: dict[str, Any] | None) -> set[str]:
    return {step["type"] for step in _steps(rule)}


def _warn(kind_of_text: str) -> None:
    log.warning(f"warning: llama.cpp gives other ids than training did for text {kind_of_text}.")


def _refusal(tokenizer: Tokenizer, reason: str) -> InputError:
    return InputError(
        f"llama.cpp would give other ids than the tokenizer {tokenizer.name}: {reason}. "
        "Export for another engine: they all read its tokenizer.json."
    )
