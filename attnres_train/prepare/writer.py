"""Writes a Megatron dataset in constant memory, and gives it its name only when it is whole.

`data/index.py` has the format. Here a document is one sequence.
megatron-core's builder writes the same bytes, but keeps the index in Python lists.
"""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.data.index import DTYPES, HEADER, MAGIC
from attnres_train.data.metadata import Metadata, read_metadata
from attnres_train.data.tokenizer import TokenBatch, Tokenizer
from attnres_train.files.disk import staging
from attnres_train.files.remote import is_url

_INDEX_CHUNK_DOCUMENTS = 2**16
ENDINGS = (".bin", ".meta.json", ".idx", ".mask")


class DatasetPaths(NamedTuple):
    """The files of a prepared dataset. Only one with answers has a mask."""

    bin: Path
    metadata: Path
    idx: Path
    mask: Path


def dataset_paths(prefix: str) -> DatasetPaths:
    return DatasetPaths(*(Path(prefix + ending) for ending in ENDINGS))


def check_prefix(prefix: str) -> None:
    require(not is_url(prefix), f"--out {prefix} is a URL. Prepare into a folder, and then copy the files there.")
    require(
        prefix.rpartition("/")[2] not in ("", ".", ".."),
        f"--out {prefix!r} names a folder. Add a name for the files, as in {Path(prefix, 'corpus')}.",
    )
    for path in dataset_paths(prefix):
        require(not os.path.isdir(path), f"--out {prefix}: {path} is a folder. Choose another prefix.")  # noqa: PTH112


def _require_replaceable(prefix: str) -> None:
    """Only a dataset that `prepare` has written may be replaced."""
    paths = dataset_paths(prefix)
    if not (present := [path for path in paths if os.path.lexists(path)]):
        return
    with suppress(InputError, OSError):
        if metadata := read_metadata(prefix):
            was_interrupted = not (paths.idx.exists() and paths.bin.exists())
            sizes = (2 * metadata.tokens, 4 * metadata.tokens)
            if was_interrupted or (
                paths.bin.stat().st_size in sizes and (metadata.mask_checksum or paths.mask not in present)
            ):
                return
    raise InputError(
        f"--out {prefix} would replace {', '.join(map(str, present))}, which is no dataset as `prepare` wrote it. "
        "Choose another prefix, or delete those files first."
    )


class DatasetWriter:
    """Appends tokens to a dataset's drafts, and finally renames them."""

    def __init__(self, staged: DatasetPaths, final: DatasetPaths, tokenizer: Tokenizer, files: ExitStack) -> None:
        self._staged = staged
        self._final = final
        self._tokenizer = tokenizer
        self._bin = files.enter_context(staged.bin.open("wb"))
        self._index = files.enter_context(staged.idx.open("wb"))
        self._index.seek(HEADER.size)  # its counts are known last
        self._digest = hashlib.sha256()
        self._files = files
        self._mask: BinaryIO | None = None  # from the first answer on
        self.scored_tokens = 0
        self._max_token_id = 0
        self._text_bytes = 0
        self.documents = 0
        self.tokens = 0

    def append(self, batch: TokenBatch) -> None:
        if batch.is_scored is not None and not self._mask:
            self._mask = self._files.enter_context(self._staged.mask.open("wb"))
            self._mask.writelines(b"\1" * len(chunk) for chunk in _chunks(self.tokens))
        is_scored = np.ones(len(batch.ids), bool) if batch.is_scored is None else batch.is_scored
        if self._mask:
            self._mask.write(is_scored.data)
        self.scored_tokens += int(is_scored.sum())
        self._bin.write(batch.ids.data)
        self._digest.update(batch.ids.data)
        self._index.write(batch.lengths.astype("<i4").data)
        self._max_token_id = max(self._max_token_id, int(batch.ids.max()))
        self._text_bytes += batch.text_bytes
        self.documents += len(batch.lengths)
        self.tokens += len(batch.ids)

    def commit(self) -> Metadata:
        self._finish_index()
        mask_checksum = ""
        if self._mask:
            _flush_to_disk(self._mask)
            with self._staged.mask.open("rb") as mask:
                mask_checksum = f"sha256:{hashlib.file_digest(mask, 'sha256').hexdigest()}"
        metadata = Metadata(
            tokenizer=self._tokenizer.name,
            vocab_size=self._tokenizer.vocab_size,
            eod_id=self._tokenizer.eod_id,
            max_token_id=self._max_token_id,
            documents=self.documents,
            tokens=self.tokens,
            text_bytes=self._text_bytes,
            checksum=f"sha256:{self._digest.hexdigest()}",
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            mask_checksum=mask_checksum,
        )
        with self._staged.metadata.open("wb") as metadata_file:
            metadata_file.write(metadata.to_json().encode())
            for file in (self._bin, self._index, metadata_file):
                _flush_to_disk(file)

        # Several renames are not atomic. With the index gone first and back last, no mixture can be opened.
        self._final.idx.unlink(missing_ok=True)
        self._final.mask.unlink(missing_ok=True)
        self._staged.metadata.replace(self._final.metadata)  # by which the next `prepare` knows the others as its own
        if self._mask:
            self._staged.mask.replace(self._final.mask)
        self._staged.bin.replace(self._final.bin)
        self._staged.idx.replace(self._final.idx)
        return metadata

    def _finish_index(self) -> None:
        self._index.flush()
        dtype = self._tokenizer.dtype
        next_offset = 0
        for chunk in _chunks(self.documents):
            lengths = np.fromfile(self._staged.idx, "<i4", len(chunk), offset=HEADER.size + 4 * chunk.start)
            sizes = lengths.astype(np.int64) * dtype.itemsize
            ends = next_offset + np.cumsum(sizes)
            self._index.write((ends - sizes).astype("<i8").data)
            next_offset = int(ends[-1])
        for chunk in _chunks(self.documents + 1):
            self._index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)
        self._index.seek(0)
        code = next(code for code, name in DTYPES.items() if name == dtype.name)
        self._index.write(HEADER.pack(MAGIC, 1, code, self.documents, self.documents + 1))


@contextmanager
def open_dataset(prefix: str, tokenizer: Tokenizer) -> Iterator[DatasetWriter]:
    """Until `commit`, everything is in a hidden folder beside the output, which is removed on leaving."""
    _require_replaceable(prefix)
    hidden = Path(prefix).with_name(f".{Path(prefix).name}.partial")
    try:
        with staging(hidden, prefix), ExitStack() as files:
            yield DatasetWriter(dataset_paths(str(hidden / "dataset")), dataset_paths(prefix), tokenizer, files)
    except OSError as error:
        problem = f"cannot write {prefix}.bin and .idx: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise RunError(f"{problem} Free some space, or give --out on another disk.") from error
        raise InputError(f"{problem} Give --out in a folder that you can write to.") from error


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _chunks(count: int) -> Iterator[range]:
    for start in range(0, count, _INDEX_CHUNK_DOCUMENTS):
        yield range(start, min(start + _INDEX_CHUNK_DOCUMENTS, count))
