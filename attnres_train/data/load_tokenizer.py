"""Finds a tokenizer by its name or path."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

# For a tokenizer whose settings name no end-of-sequence token: the first of these that it has.
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def load_tokenizer(name_or_path: str, by_class: bool = False) -> Tokenizer:
    """`by_class` lets the class in tokenizer_config.json replace the rules of tokenizer.json, as release 0.1 did."""
    if name_or_path == "bytes":
        return Tokenizer("bytes", vocab_size=257, eod_id=256)

    require(name_or_path, "--tokenizer is empty. Give `bytes`, a Hugging Face name or a path.")
    exists = os.access(name_or_path, os.F_OK)
    is_path = name_or_path.startswith(("/", ".", "~")) or name_or_path.endswith(".json")
    require(exists or not is_path, f"--tokenizer {name_or_path}: no such file or folder.")
    name = os.path.abspath(name_or_path) if exists else name_or_path  # noqa: PTH100 (keeps links)
    try:
        backend, eos_token = _load_backend(name, by_class)
    except Exception as error:  # the libraries raise many kinds, down to a bare Exception
        if isinstance(error, ModuleNotFoundError) and error.name in ("transformers", "tokenizers"):
            advice = "Install the hf extra: pip install '.[hf]' in a checkout"
        else:
            advice = (
                "Give `bytes`, a name on the Hugging Face Hub, a folder written by `save_pretrained` or "
                "a tokenizer.json. Code that comes with a tokenizer is never run."
            )
        raise InputError(f"cannot load --tokenizer {name_or_path}: {str(error).strip()}\n{advice}") from error

    # Saved settings suit a model's inputs. Here they would cut, pad or randomise documents.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None

    vocabulary = backend.get_vocab()
    eod_token = next((token for token in (eos_token, *_USUAL_EOD_TOKENS) if token in vocabulary), None)
    if eod_token is None:
        raise InputError(
            f"--tokenizer {name_or_path} has no end-of-document token: no eos_token, and none of "
            f"{', '.join(_USUAL_EOD_TOKENS)}. Set eos_token in a tokenizer_config.json beside tokenizer.json."
        )
    # Ids may have gaps, so their count would be too small.
    vocab_size = max(vocabulary.values()) + 1
    return Tokenizer(name, vocab_size, vocabulary[eod_token], backend, backend.encode_special_tokens)


def _load_backend(name: str, by_class: bool) -> tuple["tokenizers.Tokenizer", str | None]:
    """Returns the Rust tokenizer, and the end-of-sequence token if the settings name one."""
    import tokenizers

    file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    if file.is_file():
        has_settings = any(file.with_name(other).exists() for other in ("tokenizer_config.json", "config.json"))
        if file.name != "tokenizer.json" or not has_settings:
            return tokenizers.Tokenizer.from_file(str(file)), None
        name = str(file.parent)

    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} has no tokenizer.json form.")
    # Given a model's folder without its vocabulary, transformers makes a tokenizer that drops all text.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise ValueError("its vocabulary is missing.")
    definition = transformers.utils.cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    if by_class or not definition:
        return loaded.backend_tokenizer, loaded.eos_token
    backend = tokenizers.Tokenizer.from_file(definition)
    known = backend.get_vocab()
    backend.add_tokens(
        [token for _, token in sorted(loaded.added_tokens_decoder.items()) if token.content not in known]
    )
    backend.encode_special_tokens = loaded.backend_tokenizer.encode_special_tokens
    return backend, loaded.eos_token


def with_chat_template(name: str) -> Any:
    """transformers' tokenizer of that name if it has a chat template, and otherwise None."""
    path = Path(name)
    source = str(path.parent) if path.name == "tokenizer.json" else name
    if name == "bytes" or (path.exists() and not Path(source, "tokenizer_config.json").is_file()):
        return None
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return tokenizer if tokenizer.chat_template else None
