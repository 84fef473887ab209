"""One Megatron .bin/.idx pair, read as a single stream of tokens."""

import hashlib
import struct
from bisect import bisect_left
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.metadata import read_metadata

_PROBES, _LEAST_PROBE = 64, 64  # places in a file, and tokens at each; part of the checkpoint format


class TokenFile:
    """Checks a dataset against its index and the model's vocabulary, and reads any run of its tokens."""

    def __init__(self, prefix: str, vocab_size: int, probed_tokens: int = 0) -> None:
        from attnres_parallel.runtime import mcore

        self.prefix = prefix
        self._vocab_size = vocab_size
        bin_bytes = Path(f"{prefix}.bin").stat().st_size
        require(bin_bytes, f"{prefix}.bin is empty. Prepare or copy it again.")
        try:
            self._dataset = mcore.IndexedDataset(prefix)
        except (AssertionError, ValueError, IndexError, OSError, struct.error) as error:
            raise InputError(
                f"{prefix}.idx and .bin are not a readable Megatron dataset ({error or 'the index is inconsistent'})."
                " They may be cut short: prepare or copy them again."
            ) from None
        self.tokens = self._check_size(bin_bytes)
        self.metadata = read_metadata(prefix)
        if self.metadata:
            require(
                self.metadata.tokens == self.tokens,
                f"{prefix}.meta.json describes {self.metadata.tokens} tokens, but {prefix}.bin has {self.tokens}. "
                "Prepare the data again, or delete the stale .meta.json.",
            )
            self._check_id(self.metadata.max_token_id, "")
        self.fingerprint = self._probe(probed_tokens)

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        dtype = self._dataset.index.dtype
        ids: NDArray[np.int64] = self._dataset.bin_reader.read(dtype, count, start * dtype().itemsize).astype(np.int64)
        for place in (ids.argmin(), ids.argmax()):
            self._check_id(int(ids[place]), f" at token {start + place}")
        return ids

    def document_starts(self, start: int, stop: int) -> list[int]:
        """The tokens within this range that begin a document, by the index: the data needs no end marks."""
        index = self._dataset.index

        def first_token(document: int) -> int:
            sequence = index.document_indices[document]
            return int(index.sequence_pointers[sequence]) // index.dtype_size if sequence < len(index) else self.tokens

        documents = range(len(index.document_indices))
        low, high = (bisect_left(documents, token, key=first_token) for token in (start, stop))
        return [first_token(document) for document in documents[low:high]]

    def _check_size(self, found: int) -> int:
        index = self._dataset.index
        require(
            np.issubdtype(index.dtype, np.integer),
            f"{self.prefix}.idx says that it holds {index.dtype.__name__} values, not token ids.",
        )
        tokens = (
            int(index.sequence_pointers[-1]) // index.dtype_size + int(index.sequence_lengths[-1]) if len(index) else 0
        )
        expected = tokens * index.dtype_size
        require(
            found == expected,
            f"{self.prefix}.bin has {found} bytes, but its index describes {expected}. It is cut short or "
            "belongs to another index: prepare or copy both again.",
        )
        return tokens

    def _check_id(self, token: int, place: str) -> None:
        needed = self.metadata.vocab_size if self.metadata else token + 1
        require(token >= 0, f"{self.prefix}.bin holds the negative id {token}{place}. Prepare it again.")
        require(
            token < self._vocab_size,
            f"{self.prefix}.bin holds id {token}{place}, beyond model.vocab_size={self._vocab_size}. "
            f"Set model.vocab_size to the tokenizer's size, at least {max(needed, token + 1)}.",
        )

    def _probe(self, tokens: int) -> str:
        """Hashes about this many tokens, from all over the file: enough to notice other data, at a fixed cost."""
        digest = hashlib.sha256(str(self.tokens).encode())
        count = min(max(tokens // _PROBES, _LEAST_PROBE), -(-self.tokens // (_PROBES - 1)))
        for start in sorted({(self.tokens - count) * i // (_PROBES - 1) for i in range(_PROBES)}):
            digest.update(self.read(start, count).astype("<i8").tobytes())
        return digest.hexdigest()
