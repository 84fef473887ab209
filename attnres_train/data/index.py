"""Megatron's .idx file, and reading parts of files.

PREFIX.bin is the ids, end to end. PREFIX.idx is, in little-endian order: the header below; each sequence's length
(int32); its byte offset in the .bin (int64); and the sequence at which each document starts, with the sequence count
last (int64).
"""

import os
import struct
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.remote import Remote, is_url

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document starts
MAGIC = b"MMIDIDX\0\0"
DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"], start=1))
_CHECKED_DOCUMENTS = 2**16


class OpenFile:
    """Reads by position. A memory map would kill the process with SIGBUS if the file were cut short meanwhile."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, count: int) -> bytes:
        try:
            content = os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the file system.") from None
        require(len(content) == count, f"{self.path} has been cut short while it was in use. Restore it.")
        return content


class RemoteFile:
    """The same in object storage. Small reads, as of a search in an index, share cached blocks."""

    _BLOCK = 2**16

    def __init__(self, path: str) -> None:
        self.path = path
        self._remote = Remote(path)
        self.size: int = self._asking(self._remote.size)
        self._block = lru_cache(256)(lambda start: self._fetch(start, min(self._BLOCK + 8, self.size - start)))

    def read(self, offset: int, count: int) -> bytes:
        within = offset % self._BLOCK
        return self._fetch(offset, count) if count > 8 else self._block(offset - within)[within : within + count]

    def _fetch(self, offset: int, count: int) -> bytes:
        content: bytes = self._asking(self._remote.read_bytes, offset, offset + count)
        require(len(content) == count, f"{self.path} has been cut short while it was in use. Restore it.")
        return content

    def _asking(self, method: Callable[..., Any], *arguments: int) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            raise InputError(
                f"Cannot read {self.path}: {error.strerror}. Check the store and your credentials."
            ) from None


def open_file(path: str) -> OpenFile | RemoteFile:
    return RemoteFile(path) if is_url(path) else OpenFile(path)


class Index:
    """Where a dataset's documents begin."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._file = open_file(f"{prefix}.idx")
        damaged = (
            f"{prefix}.idx and .bin are not a readable Megatron dataset. "
            "They may be cut short: prepare or copy them again."
        )
        require(self._file.size >= HEADER.size, damaged)
        magic, version, code, self._sequences, self.starts = HEADER.unpack(self._file.read(0, HEADER.size))
        self._offsets = HEADER.size + 4 * self._sequences
        self._documents = self._offsets + 8 * self._sequences
        require(
            (magic, version) == (MAGIC, 1) and code in DTYPES and self._file.size >= self._documents + 8 * self.starts,
            damaged,
        )
        self.dtype = np.dtype(DTYPES[code]).newbyteorder("<")
        self.tokens = 0
        if self._sequences:
            self.tokens = self._first_of(self._sequences - 1) + self._number(self._offsets - 4, 4)

    def check_documents(self) -> None:
        """Requires the list of documents to rise from the first sequence to the end. Of a long one, it reads a part."""
        count = min(self.starts, _CHECKED_DOCUMENTS)
        listed = np.frombuffer(self._file.read(self._documents, 8 * count), "<i8").tolist() if count else []
        listed += [self._number(self._documents + 8 * (self.starts - 1), 8)] if count else []
        require(
            listed[:1] == [0] and listed[-1] == self._sequences and listed == sorted(listed),
            f"The list of documents in {self._prefix}.idx does not rise from 0 to its {self._sequences} sequences, "
            "so the documents cannot be told apart. Build the dataset again, or set data.separate_documents=false.",
        )

    def document_bounds(self) -> NDArray[np.int64]:
        """Returns the tokens at which documents begin, and the count of tokens last."""
        firsts = np.frombuffer(self._file.read(self._documents, 8 * self.starts) if self.starts else b"", "<i8")
        bounds = np.concatenate([[0], self.document_ends()])
        return np.unique(
            bounds[np.concatenate([[0, self._sequences], firsts]).astype(np.int64).clip(0, self._sequences)]
        )

    def first_token(self, document: int) -> int:
        sequence = self._number(self._documents + 8 * document, 8)
        return self._first_of(sequence) if sequence < self._sequences else self.tokens

    def document_ends(self) -> NDArray[np.int64]:
        """Returns where each sequence ends. In data from `prepare`, each document is one."""
        return np.frombuffer(self._file.read(HEADER.size, 4 * self._sequences), "<i4").cumsum(dtype=np.int64)

    def _first_of(self, sequence: int) -> int:
        return self._number(self._offsets + 8 * sequence, 8) // self.dtype.itemsize

    def _number(self, offset: int, size: int) -> int:
        return int.from_bytes(self._file.read(offset, size), "little")
