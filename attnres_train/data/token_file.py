"""One Megatron .bin/.idx pair, read as a single stream of tokens."""

import hashlib
from bisect import bisect_left
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.index import Index, open_file
from attnres_train.data.metadata import read_metadata
from attnres_train.data.paths import is_file
from attnres_train.data.tokenizer_files import ARCHIVE, TokenizerArchive

_PROBES, _LEAST_PROBE = 64, 64  # places in a file, and tokens at each; part of the checkpoint format


class TokenFile:
    """Checks a dataset against its index and the model's vocabulary, and reads any run of its tokens."""

    def __init__(self, prefix: str, vocab_size: int, probed_tokens: int = 0) -> None:
        self.prefix = prefix
        self._vocab_size = vocab_size
        self._bin = open_file(f"{prefix}.bin")
        require(self._bin.size, f"{prefix}.bin is empty. Prepare or copy it again.")
        self._index = Index(prefix)
        self.tokens = self._index.tokens
        self._check_size()
        self.metadata = read_metadata(prefix)
        if self.metadata:
            require(
                self.metadata.tokens == self.tokens,
                f"{prefix}.meta.json describes {self.metadata.tokens} tokens, but {prefix}.bin has {self.tokens}. "
                "Prepare the data again, or delete the stale .meta.json.",
            )
            self._check_id(self.metadata.max_token_id, "")
        self.fingerprint = self.probe(probed_tokens)
        self.mask = None
        if self.metadata and self.metadata.mask_checksum:
            self.fingerprint += self.metadata.mask_checksum
            self.mask = open_file(f"{prefix}.mask")
            require(self.mask.size == self.tokens, f"{prefix}.mask does not belong to {prefix}.bin. Copy both again.")
        elif self.has_beside(".mask"):
            raise InputError(
                f"{prefix}.mask is a loss mask, but no {prefix}.meta.json describes it. Copy that file too, or prepare "
                "the data again. To score every token, delete the mask."
            )
        self._has_sound_documents = False

    def has_beside(self, ending: str) -> bool:
        return is_file(self.prefix + ending)

    def by_kind(self, span: range) -> list[tuple[range, bool]]:
        """Cuts a span where plain text meets documents with answers, and says of each part whether it has answers."""
        if not (self.mask and self.metadata and self.metadata.plain_stop):
            return [(span, bool(self.mask))]
        bounds = pairwise([0, self.metadata.plain_start, self.metadata.plain_stop, self.tokens])
        parts = [range(max(span.start, start), min(span.stop, stop)) for start, stop in bounds]
        return [(part, has_answers) for part, has_answers in zip(parts, (True, False, True), strict=True) if part]

    def check_documents(self) -> None:
        if not self._has_sound_documents:
            self._index.check_documents()
            self._has_sound_documents = True

    def document_bounds(self) -> NDArray[np.int64]:
        return self._index.document_bounds()

    def tokenizer_archive(self) -> TokenizerArchive | None:
        """Returns None for data that has none, or that was copied without it."""
        if not (self.metadata and self.metadata.tokenizer_checksum and self.has_beside(f".{ARCHIVE}")):
            return None
        file = open_file(f"{self.prefix}.{ARCHIVE}")
        stored = file.read(0, file.size)
        require(
            self.metadata.tokenizer_checksum == f"sha256:{hashlib.sha256(stored).hexdigest()}",
            f"{file.path} does not belong to {self.prefix}.bin. Copy it again.",
        )
        return TokenizerArchive.from_bytes(stored, file.path)

    def document_ends(self) -> NDArray[np.int64]:
        return self._index.document_ends()

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        size = self._index.dtype.itemsize
        ids = np.frombuffer(self._bin.read(start * size, count * size), self._index.dtype).astype(np.int64)
        for place in (ids.argmin(), ids.argmax()):
            self._check_id(int(ids[place]), f" at token {start + place}")
        return ids

    def document_starts(self, start: int, stop: int) -> list[int]:
        """The tokens within this range that begin a document, by the index: the data needs no end marks."""
        documents = range(self._index.starts)
        low, high = (bisect_left(documents, token, key=self._index.first_token) for token in (start, stop))
        return list(map(self._index.first_token, documents[low:high]))

    def _check_size(self) -> None:
        dtype = self._index.dtype
        require(
            np.issubdtype(dtype, np.integer),
            f"{self.prefix}.idx says that it holds {dtype.name} values, not token ids.",
        )
        require(
            self._bin.size == self.tokens * dtype.itemsize,
            f"{self.prefix}.bin has {self._bin.size} bytes, but its index describes {self.tokens * dtype.itemsize}. It "
            "is cut short or belongs to another index: prepare or copy both again.",
        )

    def _check_id(self, token: int, place: str) -> None:
        needed = self.metadata.vocab_size if self.metadata else token + 1
        require(token >= 0, f"{self.prefix}.bin holds the negative id {token}{place}. Prepare it again.")
        require(
            token < self._vocab_size,
            f"{self.prefix}.bin holds id {token}{place}, beyond model.vocab_size={self._vocab_size}. "
            f"Set model.vocab_size to the tokenizer's size, at least {max(needed, token + 1)}.",
        )

    def probe(self, tokens: int) -> str:
        """Hashes about this many tokens, from all over the file: enough to notice other data, at a fixed cost."""
        digest = hashlib.sha256(str(self.tokens).encode())
        count = min(max(tokens // _PROBES, _LEAST_PROBE), -(-self.tokens // (_PROBES - 1)))
        for start in sorted({(self.tokens - count) * i // (_PROBES - 1) for i in range(_PROBES)}):
            digest.update(self.read(start, count).astype("<i8").tobytes())
        return digest.hexdigest()
