"""An export's tokenizer and generation settings. The loaded tokenizer gives the ids that `prepare` gave."""

import json
from typing import Any

from attnres_train.checkpoint.trained import Trained
from attnres_train.data.tokenizer import BYTE_SPELLINGS, EXPORTED_BYTES_EOD, Tokenizer
from attnres_train.data.tokenizer_files import (
    CONFIG,
    DEFINITION,
    GENERATION,
    GENERIC_CLASS,
    SETTINGS,
    TEMPLATE,
    VOCABULARIES,
    Files,
    as_json,
    end_ids_in,
    json_in,
    matching,
)

# Settings that hold only for the very tokenizer.json that they came with.
_OF_THE_DEFINITION = ("added_tokens_decoder", "add_bos_token", "add_eos_token")
# Settings with which transformers would load another class, other files or other rules.
_NEVER_INHERITED = ("auto_map", "chat_template", "legacy", "add_prefix_space", "fix_mistral_regex", "tokenizer_file")
_MAY_BE_INHERITED = ("padding_side", "model_input_names")
_QWEN_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+"  # the part of its pattern that no other has


def exported_tokenizer(trained: Trained, tokenizer: Tokenizer) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the files, and the token ids for config.json. They add to those of the model that the run began from."""
    pretrained = trained.archive.pretrained if trained.inherits_settings(tokenizer) else {}
    original = trained.original_tokenizer if pretrained else None
    is_unchanged = original is not None and original.fingerprint == tokenizer.fingerprint
    contents = tokenizer_files(tokenizer, trained.config.model.vocab_size)
    template = contents[SETTINGS].get("chat_template")
    copied = matching(pretrained, (*VOCABULARIES, "merges.txt", "added_tokens.json")) if is_unchanged else []

    dropped = (*_NEVER_INHERITED, *(() if DEFINITION in copied else _OF_THE_DEFINITION))
    inherited = {key: value for key, value in json_in(pretrained, SETTINGS).items() if key not in dropped}
    contents[SETTINGS] = inherited | contents[SETTINGS] | {k: inherited[k] for k in _MAY_BE_INHERITED if k in inherited}

    config = json_in(pretrained, CONFIG)
    token_ids = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    token_ids["eos_token_id"] = contents[GENERATION]["eos_token_id"]
    has_same_rows = config.get("vocab_size") == trained.config.model.vocab_size
    if GENERATION in pretrained and is_unchanged and has_same_rows and not _has_new_ends(tokenizer, pretrained):
        copied.append(GENERATION)
    else:
        contents[GENERATION] = _merged_generation(contents[GENERATION] | token_ids, pretrained, tokenizer, original)

    files = {name: as_json(content) for name, content in contents.items()}
    files |= {name: pretrained[name] for name in copied}
    if isinstance(template, str):  # where transformers saves one; other readers look in the settings
        files[TEMPLATE] = template.encode()
    return files, token_ids


def keeping_its_rules(files: dict[str, bytes], model_type: str) -> dict[str, bytes]:
    """AutoTokenizer gives a qwen2 model Qwen's rules for splitting text, unless its tokenizer names a class of its own.

    Without `trust_remote_code` it then takes the generic class, and with it this one, which is the same.
    """
    splitter = json.dumps(json_in(files, DEFINITION).get("pre_tokenizer")) if model_type == "qwen2" else None
    if splitter is None or json.dumps(_QWEN_WORDS)[1:-1] in splitter:
        return files
    settings = json_in(files, SETTINGS) | {"auto_map": {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}}
    code = f"from transformers import {GENERIC_CLASS}\n\n\nclass PlainTokenizer({GENERIC_CLASS}):\n    pass\n"
    return files | {SETTINGS: as_json(settings), "tokenization_plain.py": code.encode()}


def _has_new_ends(tokenizer: Tokenizer, pretrained: Files) -> bool:
    known = end_ids_in(pretrained) or [tokenizer.eod_id]
    return not {tokenizer.eod_id, *tokenizer.end_ids} <= set(known)


def _merged_generation(
    ours: dict[str, Any], pretrained: Files, tokenizer: Tokenizer, original: Tokenizer | None
) -> dict[str, Any]:
    """Keeps the open model's way of sampling, and no longer suppresses the ids that have got a token."""
    inherited = json_in(pretrained, GENERATION)
    new_ids = set(tokenizer.vocabulary.values()) - set(original.vocabulary.values()) if original else set()
    suppressed = {*ours.get("suppress_tokens", []), *(set(inherited.pop("suppress_tokens", None) or []) - new_ids)}
    merged = ours | inherited | {"eos_token_id": ours["eos_token_id"]}
    return merged | ({"suppress_tokens": sorted(suppressed)} if suppressed else {})


def tokenizer_files(tokenizer: Tokenizer, model_vocab_size: int) -> dict[str, Any]:
    """Returns the content of each JSON file, by its name."""
    eod, backend = tokenizer.eod_id, tokenizer.backend
    # Not `id_to_token`, whose spelling is the normalised one.
    spellings = {number: token for token, number in tokenizer.vocabulary.items()}
    if backend is None:
        spellings[eod] = EXPORTED_BYTES_EOD
    definition = _bytes(eod) if backend is None else json.loads(backend.to_str())
    definition["post_processor"] = _adding([spellings[number] for number in tokenizer.start_ids], tokenizer.start_ids)
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "pad_token": spellings[eod],
        **{role: token for role, token in tokenizer.special_tokens.items() if str(token) in tokenizer.vocabulary},
        "eos_token": spellings[eod],
        "padding_side": "left",
        "split_special_tokens": tokenizer.split_special_tokens or _ends_with_plain_text(tokenizer, spellings[eod]),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if isinstance(templates := tokenizer.chat_template, dict):
        settings["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    elif templates:
        settings["chat_template"] = templates

    ends = list(dict.fromkeys([*tokenizer.end_ids, eod]))
    generation: dict[str, Any] = {
        "bos_token_id": (*tokenizer.start_ids, eod)[0],
        "eos_token_id": ends if len(ends) > 1 else eod,
        "pad_token_id": tokenizer.vocabulary.get(str(settings["pad_token"]), eod),
    }
    if unused := sorted(set(range(model_vocab_size)) - spellings.keys()):
        generation["suppress_tokens"] = unused  # they stand for no text
    return {DEFINITION: definition, SETTINGS: settings, GENERATION: generation}


def _ends_with_plain_text(tokenizer: Tokenizer, end: str) -> bool:
    """Whether documents end with an ordinary token, such as a line break, and no token is special.

    transformers makes the end token special, and would then cut text around it, which `prepare` did not. Any other end
    token must be found in text, since trainers append it that way.
    """
    if tokenizer.backend is None:
        return False
    added = tokenizer.backend.get_added_tokens_decoder()
    if tokenizer.eod_id in added or any(token.special for token in added.values()):
        return False
    return tokenizer.backend.encode(f"a{end}", add_special_tokens=False).ids[-1:] == [tokenizer.eod_id]


def _adding(tokens: list[str], ids: tuple[int, ...]) -> dict[str, Any] | None:
    """Returns the post-processor that puts these tokens ahead of a text."""
    if not tokens:
        return None
    start = {"SpecialToken": {"id": "start", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {"start": {"id": "start", "ids": list(ids), "tokens": tokens}},
    }


def _bytes(eod_id: int) -> dict[str, Any]:
    """Byte-level BPE without merges."""
    vocabulary = {spelling: byte for byte, spelling in enumerate(BYTE_SPELLINGS)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    matching = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": eod_id, "content": EXPORTED_BYTES_EOD, "special": True, **matching}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
