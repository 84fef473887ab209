"""Turns the vocabularies of SentencePiece, tiktoken and Mistral's Tekken into a tokenizer.json with the same ids.

transformers' own conversions give other ids: they apply Llama 3's pattern to every tiktoken file, and replace
SentencePiece's rules for white space with those of the tokenizer's class.
"""

import ast
import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from attnres_train.data.tokenizer import BYTE_SPELLINGS
from attnres_train.data.tokenizer_files import (
    DEFINITION,
    FOREIGN,
    GENERIC_CLASS,
    SETTINGS,
    Files,
    as_json,
    json_in,
    matching,
)

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How Kimi, Moonlight and K2 split text. A tiktoken file does not say.
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The first ids of those Tekken files that do not list their special tokens.
_TEKKEN_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_SPACE = "▁"
_FIRST = "\U0010fffd"  # a private character, which marks the start of a text between two steps of the rules
_PROBE = "  Two  spaces,   three,\ta tab\n\n    and ﬁ 2026 残差 🙂 "

Converted = tuple[Tokenizer, dict[str, Any]]  # with the defaults that the vocabulary gives to tokenizer_config.json


def with_definition(files: Files) -> Files:
    """Adds a tokenizer.json, and settings that suit it, if the files have only another library's vocabulary."""
    foreign = matching(files, FOREIGN)
    if DEFINITION in files or not foreign:
        return files
    name = foreign[0]
    settings = json_in(files, SETTINGS)
    added = {number: {"content": token} for token, number in json_in(files, "added_tokens.json").items()}
    added |= {int(number): token for number, token in settings.pop("added_tokens_decoder", {}).items()}
    if name == "tekken.json":
        tokenizer, defaults = _from_tekken(json_in(files, name))
    elif re.match(rb"[\w+/=]+ \d+\r?\n", files[name]):
        tokenizer, defaults = _from_tiktoken(files[name], _split_pattern(files, name), added)
    else:
        tokenizer, defaults = _from_sentencepiece(files[name], settings.get("legacy") is not False)
    for number, token in sorted(added.items()):
        if tokenizer.id_to_token(number) is None:
            tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
        if tokenizer.id_to_token(number) != token["content"]:
            raise ValueError(f"its settings give {token['content']} the id {number}, which does not fit {name}.")

    settings = defaults | json_in(files, "special_tokens_map.json") | settings
    start = settings.get("bos_token")
    start = start["content"] if isinstance(start, dict) else start
    if settings.pop("add_bos_token", False) and start:
        tokenizer.post_processor = processors.TemplateProcessing(
            [start, "$A"], [start, "$A", start, "$B"], [(start, tokenizer.token_to_id(start))]
        )
    for key in ("add_eos_token", "add_prefix_space", "legacy"):
        settings.pop(key, None)
    settings["tokenizer_class"] = GENERIC_CLASS
    return {**files, DEFINITION: tokenizer.to_str().encode(), SETTINGS: as_json(settings)}


def _from_tiktoken(content: bytes, pattern: str, added: Mapping[int, Any]) -> Converted:
    tokens = {b64decode(token): int(rank) for token, rank in map(bytes.split, filter(None, content.splitlines()))}
    # The ids between the named special tokens are reserved. They get the names that Kimi's code gives them.
    numbers = range(len(tokens), max(added, default=0) + 1)
    specials = {number: added.get(number, {"content": f"<|reserved_token_{number}|>"}) for number in numbers}
    names = {token["content"] for token in specials.values()}
    defaults = {key: name for key, name in [("bos_token", "[BOS]"), ("eos_token", "[EOS]")] if name in names}
    return _byte_pairs(tokens, pattern, specials), defaults


def _split_pattern(files: Files, name: str) -> str:
    """Finds the `pat_str` of the tokenizer's code, which is parsed and never run."""
    for code in matching(files, ("tokenization_*.py",)):
        for node in ast.walk(ast.parse(files[code])):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower().endswith("pat_str"):
                match node.value:
                    case ast.Constant(str(pattern)):
                        return pattern
                    case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [ast.List() | ast.Tuple()]):
                        return separator.join(ast.literal_eval(node.value.args[0]))
    if name != "tiktoken.model":
        raise ValueError(f"{name} is a tiktoken file, which does not say how text is split. It needs a {DEFINITION}.")
    return KIMI_PATTERN


def _from_tekken(content: dict[str, Any]) -> Converted:
    config = content["config"]
    first = config["default_num_special_tokens"]
    listed = {token["rank"]: token["token_str"] for token in content.get("special_tokens") or []}
    names = listed or dict(enumerate(_TEKKEN_SPECIALS))
    specials = {number: {"content": names.get(number, f"<SPECIAL_{number}>")} for number in range(first)}
    used = content["vocab"][: config["default_vocab_size"] - first]
    tokens = {b64decode(token["token_bytes"]): first + token["rank"] for token in used}
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return _byte_pairs(tokens, config["pattern"], specials), defaults


def _byte_pairs(tokens: Mapping[bytes, int], pattern: str, specials: Mapping[int, Any]) -> Tokenizer:
    """tiktoken takes a whole word if it has one, and otherwise first joins the pair that gives the lowest id."""
    vocabulary = {"".join(BYTE_SPELLINGS[byte] for byte in token): number for token, number in tokens.items()}
    merges = _merges(vocabulary, vocabulary.__getitem__)
    vocabulary |= {token["content"]: number for number, token in specials.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], special=token.get("special", True), normalized=False)
            for token in specials.values()
        ]
    )
    return tokenizer


def _from_sentencepiece(content: bytes, spaces_follow_specials: bool) -> Converted:
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    processor = sentencepiece.SentencePieceProcessor(model_proto=content)
    proto = ModelProto.FromString(content)
    kind = ModelProto.SentencePiece
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == kind.NORMAL}
    symbols = [piece.piece for piece in proto.pieces if piece.type == kind.USER_DEFINED]
    has_bytes = proto.trainer_spec.byte_fallback
    model: Any
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        lowest = min(scores.values())
        pieces = [(piece.piece, scores.get(piece.piece, lowest)) for piece in proto.pieces]
        pieces = [(piece, 0.0 if piece in symbols else score) for piece, score in pieces]
        model = models.Unigram(pieces, processor.unk_id(), has_bytes)
    else:
        model = models.BPE(
            {piece.piece: number for number, piece in enumerate(proto.pieces)},
            # Among equal scores SentencePiece goes on from the left, so the longer piece comes first.
            _merges(scores, lambda piece: (-scores[piece], -len(piece))),
            unk_token=processor.id_to_piece(processor.unk_id()),
            fuse_unk=True,
            byte_fallback=has_bytes,
            ignore_merges=bool(symbols),
        )
    tokenizer = Tokenizer(model)
    _set_space_rules(tokenizer, proto.normalizer_spec, symbols, spaces_follow_specials)
    specials = (piece.piece for piece in proto.pieces if piece.type in (kind.CONTROL, kind.UNKNOWN))
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in specials])
    if tokenizer.encode(_PROBE).ids != processor.encode(_PROBE):
        raise ValueError(f"this SentencePiece model has rules that a {DEFINITION} cannot state.")
    ids = {
        "bos_token": processor.bos_id(),
        "eos_token": processor.eos_id(),
        "unk_token": processor.unk_id(),
        "pad_token": processor.pad_id(),
    }
    defaults = {key: processor.id_to_piece(number) for key, number in ids.items() if number >= 0}
    return tokenizer, defaults | {"add_bos_token": True}


def _set_space_rules(tokenizer: Tokenizer, spec: Any, symbols: list[str], spaces_follow_specials: bool) -> None:
    """`symbols` are the pieces that are always taken whole."""
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])

    splits: list[Any] = []
    if spec.add_dummy_prefix and not (spaces_follow_specials or spec.remove_extra_whitespaces):
        # The normalizer puts a space after every special token too. These steps take all but the first away again.
        splits.append(pre_tokenizers.Metaspace(_FIRST, prepend_scheme="first", split=False))
        splits.append(pre_tokenizers.Split(Regex(rf"\A[{_FIRST}{_SPACE}]"), "removed"))
    if symbols:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    if splits:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    strip = decoders.Strip(" ", int(spec.add_dummy_prefix), 0)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
    )


def _merges(pieces: Mapping[str, object], rank: Callable[[str], Any]) -> list[tuple[str, str]]:
    """Lists every way to make a piece from two others. Of two that overlap in a run, the one on the left wins."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=rank)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
