"""A tokenizer's files. With its default arguments the loaded tokenizer gives the ids that `prepare` gave."""

import json
from typing import Any

from attnres_train.data.tokenizer import BYTE_SPELLINGS, BYTES_EOD, Tokenizer


def tokenizer_files(tokenizer: Tokenizer, model_vocab_size: int) -> dict[str, Any]:
    """The content of each JSON file, by its name."""
    eod, backend = tokenizer.eod_id, tokenizer.backend
    if backend is None:
        definition = _bytes(eod)
        eod_token = BYTES_EOD
        ids = set(range(tokenizer.vocab_size))
    else:
        # The post-processor adds such tokens as a document's start, which training never saw.
        definition = json.loads(backend.to_str()) | {"post_processor": None}
        # Not `id_to_token`, whose spelling is the normalised one.
        eod_token = next(token for token, number in backend.get_vocab().items() if number == eod)
        ids = set(backend.get_vocab().values())
    # transformers makes the end of a document special. Where `prepare` knew no special token, text must not match it.
    knows_specials = backend is not None and any(token["special"] for token in definition["added_tokens"])
    generation: dict[str, Any] = {"bos_token_id": eod, "eos_token_id": eod, "pad_token_id": eod}
    if unused := sorted(set(range(model_vocab_size)) - ids):
        generation["suppress_tokens"] = unused  # they stand for no text
    return {
        "tokenizer.json": definition,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": eod_token,
            "pad_token": eod_token,
            "padding_side": "left",
            "split_special_tokens": tokenizer.split_special_tokens or not knows_specials,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        },
        "generation_config.json": generation,
    }


def _bytes(eod_id: int) -> dict[str, Any]:
    """Byte-level BPE without merges."""
    vocabulary = {spelling: byte for byte, spelling in enumerate(BYTE_SPELLINGS)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    matching = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": eod_id, "content": BYTES_EOD, "special": True, **matching}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
