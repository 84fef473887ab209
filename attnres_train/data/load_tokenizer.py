"""Builds a tokenizer from its name, its path or its files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import (
    CONFIG,
    DEFINITION,
    FOREIGN,
    GENERIC_CLASS,
    SETTINGS,
    Files,
    as_json,
    json_in,
    matching,
    read_files,
    templates_in,
    write_folder,
)

if TYPE_CHECKING:
    import tokenizers

# For a tokenizer whose settings name no end-of-sequence token: the first of these that it has.
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def load_tokenizer(name_or_path: str, by_class: bool = False) -> Tokenizer:
    """`by_class` lets the class in tokenizer_config.json choose the rules, as it did for data of earlier releases."""
    if name_or_path == "bytes":
        return Tokenizer("bytes", vocab_size=257, eod_id=256)

    require(name_or_path, "--tokenizer is empty. Give `bytes`, a Hugging Face name or a path.")
    exists = os.access(name_or_path, os.F_OK)
    is_path = name_or_path.startswith(("/", ".", "~")) or name_or_path.endswith((".json", ".model"))
    require(exists or not is_path, f"--tokenizer {name_or_path}: no such file or folder.")
    name = os.path.abspath(name_or_path) if exists else name_or_path  # noqa: PTH100 (keeps links)
    with _loading(f"--tokenizer {name_or_path}"):
        return _build(name, read_files(name), by_class)


def tokenizer_from(files: Files, name: str, by_class: bool = False) -> Tokenizer:
    with _loading(f"the tokenizer {name}"):
        return _build(name, files, by_class)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot load {what}: {error}") from error
    except Exception as error:  # the libraries raise many kinds, down to a bare Exception
        if isinstance(error, ModuleNotFoundError) and error.name in ("transformers", "tokenizers", "sentencepiece"):
            advice = "Install the hf extra: pip install '.[hf]' in a checkout"
        else:
            advice = (
                "Give `bytes`, a name on the Hugging Face Hub, a model's folder or a tokenizer.json. "
                "Code that comes with a tokenizer is never run."
            )
        raise InputError(f"cannot load {what}: {str(error).strip()}\n{advice}") from error


def _build(name: str, files: Files, by_class: bool) -> Tokenizer:
    from attnres_train.data.convert_tokenizer import with_definition

    backend, loaded = _load_backend(files if by_class else with_definition(files), by_class)
    # Saved settings suit a model's inputs. Here they would cut, pad or randomise documents.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None

    special_tokens = dict(loaded.special_tokens_map) if loaded else {}
    vocabulary = backend.get_vocab()
    candidates = (special_tokens.get("eos_token"), *_USUAL_EOD_TOKENS)
    eod_token = next((token for token in candidates if token and token in vocabulary), "")
    require(
        eod_token,
        f"it has no end-of-document token: no eos_token, and none of {', '.join(_USUAL_EOD_TOKENS)}. "
        "Set eos_token in a tokenizer_config.json beside its vocabulary.",
    )
    marked = (loaded.backend_tokenizer if loaded else backend).encode(eod_token)
    return Tokenizer(
        name,
        vocab_size=max(vocabulary.values()) + 1,  # ids may have gaps, so their count would be too small
        eod_id=vocabulary[eod_token],
        backend=backend,
        split_special_tokens=backend.encode_special_tokens,
        files=files,
        special_tokens=special_tokens | {"eos_token": eod_token},
        chat_template=templates_in(files),
        start_ids=tuple(marked.ids[: marked.sequence_ids.index(0)]) if 0 in marked.sequence_ids else (),
    )


def _load_backend(files: Files, by_class: bool) -> tuple["tokenizers.Tokenizer", Any]:
    """Returns the Rust tokenizer, and that of transformers if there are settings for it to read."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer(files[DEFINITION]) if DEFINITION in files else None
    if backend and not files.keys() & {SETTINGS, CONFIG, "special_tokens_map.json"}:
        return backend, None
    loaded = _with_transformers(files)
    if by_class or not backend:
        return loaded.backend_tokenizer, loaded
    known = backend.get_vocab()
    backend.add_tokens(
        [token for _, token in sorted(loaded.added_tokens_decoder.items()) if token.content not in known]
    )
    backend.encode_special_tokens = loaded.backend_tokenizer.encode_special_tokens
    return backend, loaded


def _with_transformers(files: Files) -> Any:
    import transformers

    files = dict(files)
    if DEFINITION in files:
        for name in matching(files, FOREIGN):  # which would make transformers ask for their libraries
            del files[name]
        settings = json_in(files, SETTINGS)
        if settings.pop("auto_map", None) or settings.get("tokenizer_class") == GENERIC_CLASS:
            files[SETTINGS] = as_json(settings | {"tokenizer_class": GENERIC_CLASS})
            files.pop(CONFIG, None)
    with tempfile.TemporaryDirectory() as folder:
        write_folder(files, Path(folder))
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} has no tokenizer.json form.")
    # Given a model's folder without its vocabulary, transformers makes a tokenizer that drops all text.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise ValueError("its vocabulary is missing.")
    return loaded
