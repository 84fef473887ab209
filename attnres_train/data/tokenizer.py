"""The two tokenizers: UTF-8 bytes, and Hugging Face's."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnres_parallel.runtime.errors import InputError, require

if TYPE_CHECKING:
    import tokenizers

# For a tokenizer whose settings name no end-of-sequence token: the first of these that it has.
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class TokenBatch(NamedTuple):
    """Some tokenized documents."""

    ids: NDArray[np.integer]  # the documents end to end, each closed by the end-of-document id
    lengths: NDArray[np.int32]
    text_bytes: int


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into ids and back, the same way in every command."""

    name: str
    vocab_size: int
    eod_id: int
    # None for bytes. Workers get only this Rust object, and so never spend seconds importing transformers.
    backend: "tokenizers.Tokenizer | None" = None
    split_special_tokens: bool = False  # a setting of the backend that pickling loses

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<i4")

    def encode(self, documents: Sequence[bytes]) -> TokenBatch:
        if self.backend is None:
            ids = np.frombuffer(b"".join(documents), np.uint8).astype(self.dtype)
            lengths = np.array([len(document) for document in documents], np.int32)
        else:
            self.backend.encode_special_tokens = self.split_special_tokens
            texts = [document.decode() for document in documents]
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
            ids = np.concatenate([np.array(encoding.ids, self.dtype) for encoding in encodings])
            lengths = np.array([len(encoding) for encoding in encodings], np.int32)
        ids = np.insert(ids, np.cumsum(lengths), self.eod_id)
        return TokenBatch(ids, lengths + 1, text_bytes=sum(map(len, documents)))

    def ids_of(self, text: str) -> list[int]:
        """As in a prepared document, but left open."""
        return [int(token) for token in self.encode([text.encode()]).ids[:-1].tolist()]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Bytes that make no character become U+FFFD."""
        if self.backend is None:
            return bytes(token for token in ids if token != self.eod_id).decode(errors="replace")
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def byte_lengths(self) -> NDArray[np.int64]:
        """How many bytes of UTF-8 each id stands for in running text. The end of a document stands for none."""
        lengths = np.ones(self.vocab_size, np.int64)
        for token, number in self.backend.get_vocab().items() if self.backend else ():
            alone = self.decode([number])
            if REPLACEMENT in alone and REPLACEMENT not in token:  # part of a character
                # SentencePiece names such a byte. Byte-level BPE spells each byte with one letter.
                lengths[number] = 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else len(token)
            else:  # a text's first token may lose its space, so the second is measured
                lengths[number] = len(self.decode([number, number]).encode()) - len(alone.encode())
        lengths[self.eod_id] = 0
        return lengths


def load_tokenizer(name_or_path: str) -> Tokenizer:
    if name_or_path == "bytes":
        return Tokenizer("bytes", vocab_size=257, eod_id=256)

    require(name_or_path, "--tokenizer is empty. Give `bytes`, a Hugging Face name or a path.")
    exists = os.access(name_or_path, os.F_OK)
    is_path = name_or_path.startswith(("/", ".", "~")) or name_or_path.endswith(".json")
    require(exists or not is_path, f"--tokenizer {name_or_path}: no such file or folder.")
    name = os.path.abspath(name_or_path) if exists else name_or_path  # noqa: PTH100 (keeps links)
    try:
        backend, eos_token = _load_backend(name)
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


def _load_backend(name: str) -> tuple["tokenizers.Tokenizer", str | None]:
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
    return loaded.backend_tokenizer, loaded.eos_token
