"""Writes a Megatron dataset as a stream, and gives it its name only when it is whole.

`data/index.py` has the format. Here a document is one sequence.
megatron-core's builder writes the same bytes, but keeps the index in Python lists.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.data.document_hashes import HASH, STORED_FROM_TOKENS, hashes_of
from attnres_train.data.index import DTYPES, HEADER, MAGIC
from attnres_train.data.metadata import Metadata, read_metadata
from attnres_train.data.tokenizer import TokenBatch, Tokenizer
from attnres_train.data.tokenizer_files import Templates, TokenizerArchive
from attnres_train.files.disk import staging, sync
from attnres_train.files.remote import is_url

_INDEX_CHUNK_DOCUMENTS = 2**16
ENDINGS = (".bin", ".meta.json", ".idx", ".mask", ".tokenizer.zip", ".hashes")


class DatasetPaths(NamedTuple):
    """The files of a prepared dataset. It has the last three only if its metadata has their checksums."""

    bin: Path
    metadata: Path
    idx: Path
    mask: Path
    tokenizer: Path
    hashes: Path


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
            optional = {
                paths.mask: metadata.mask_checksum,
                paths.tokenizer: metadata.tokenizer_checksum,
                paths.hashes: metadata.hashes_checksum,
            }
            is_described = all(optional.get(path, True) for path in present)
            if is_described and (was_interrupted or paths.bin.stat().st_size in sizes):
                return
    raise InputError(
        f"--out {prefix} would replace {', '.join(map(str, present))}, which is no dataset as `prepare` wrote it. "
        "Choose another prefix, or delete those files first."
    )


class _Part:
    """The drafts of one kind of document: the plain ones, or those with answers."""

    def __init__(self, folder: Path, name: str, files: ExitStack) -> None:
        self.ids, self.lengths, self.mask = (
            files.enter_context((folder / f"{name}.{ending}").open("w+b")) for ending in ("bin", "lengths", "mask")
        )
        self.tokens = 0


class DatasetWriter:
    """Appends tokens to a dataset's drafts, and finally renames them.

    Training cuts plain text into windows, and packs documents with answers whole. So each kind is stored together.
    """

    def __init__(self, folder: Path, final: DatasetPaths, tokenizer: Tokenizer, files: ExitStack) -> None:
        self._staged = dataset_paths(str(folder / "whole"))
        self._final = final
        self._tokenizer = tokenizer
        self._plain = _Part(folder, "dataset", files)
        self._answered = _Part(folder, "answered", files)
        for leftover in self._staged:  # of a process that was killed
            leftover.unlink(missing_ok=True)
        self._hashes = files.enter_context(self._staged.hashes.open("wb"))
        self._digest = hashlib.sha256()  # of the ids in the order in which they come
        self._max_token_id = 0
        self._text_bytes = 0
        self.scored_tokens = 0
        self.documents = 0
        self.tokens = 0

    def append(self, batch: TokenBatch, has_answers: Sequence[bool]) -> None:
        """`has_answers` has an entry for each document."""
        is_answered = np.array(has_answers)
        for part, is_chosen in [(self._plain, ~is_answered), (self._answered, is_answered)]:
            if not is_chosen.any():
                continue
            tokens = slice(None) if is_chosen.all() else np.repeat(is_chosen, batch.lengths)
            part.tokens += part.ids.write(batch.ids[tokens].data) // batch.ids.itemsize
            part.lengths.write(batch.lengths[is_chosen].astype("<i4").data)
            if part is self._answered and batch.is_scored is not None:
                part.mask.write(batch.is_scored[tokens].data)
        self._digest.update(batch.ids.data)
        self._hashes.write(hashes_of(batch.ids, batch.lengths).data)
        self._max_token_id = max(self._max_token_id, int(batch.ids.max()))
        self._text_bytes += batch.text_bytes
        self.scored_tokens += len(batch.ids) if batch.is_scored is None else int(batch.is_scored.sum())
        self.documents += len(batch.lengths)
        self.tokens += len(batch.ids)

    def commit(self, chat_template: Templates = None) -> Metadata:
        """`chat_template` is the one that has written the chats, if there were any."""
        staged = self._staged
        # The larger part comes last, since validation takes the end of a source.
        parts = sorted((part for part in (self._plain, self._answered) if part.tokens), key=lambda part: part.tokens)
        is_mixed = len(parts) > 1
        self._write_ids_and_mask(parts)
        self._write_index(parts)
        self._sort_hashes()
        if archive := TokenizerArchive(self._tokenizer.files, chat_template=chat_template).to_bytes():
            staged.tokenizer.write_bytes(archive)
        plain_start = self._answered.tokens if is_mixed and parts[0] is self._answered else 0
        metadata = Metadata(
            tokenizer=self._tokenizer.name,
            vocab_size=self._tokenizer.vocab_size,
            eod_id=self._tokenizer.eod_id,
            max_token_id=self._max_token_id,
            documents=self.documents,
            tokens=self.tokens,
            text_bytes=self._text_bytes,
            checksum=_checksum(staged.bin) if is_mixed else f"sha256:{self._digest.hexdigest()}",
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            mask_checksum=_checksum(staged.mask),
            tokenizer_checksum=_checksum(staged.tokenizer),
            hashes_checksum=_checksum(staged.hashes),
            chat_template=hashlib.sha256(json.dumps(chat_template).encode()).hexdigest()[:16] if chat_template else "",
            plain_start=plain_start,
            plain_stop=plain_start + self._plain.tokens if is_mixed else 0,
        )
        staged.metadata.write_bytes(metadata.to_json().encode())
        self._publish()
        return metadata

    def _write_ids_and_mask(self, parts: Sequence[_Part]) -> None:
        first, *others = parts
        for part in others:
            part.ids.seek(0)
            shutil.copyfileobj(part.ids, first.ids)
        first.ids.flush()
        Path(first.ids.name).replace(self._staged.bin)
        if not self._answered.tokens:
            return
        with self._staged.mask.open("wb") as mask:
            for part in parts:
                if part is self._plain:
                    mask.writelines(b"\1" * len(chunk) for chunk in _chunks(part.tokens))
                else:
                    part.mask.seek(0)
                    shutil.copyfileobj(part.mask, mask)

    def _write_index(self, parts: Sequence[_Part]) -> None:
        dtype = self._tokenizer.dtype
        code = next(code for code, name in DTYPES.items() if name == dtype.name)
        with self._staged.idx.open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, self.documents, self.documents + 1))
            for part in parts:
                part.lengths.seek(0)
                shutil.copyfileobj(part.lengths, index)
            index.flush()
            next_offset = 0
            for chunk in _chunks(self.documents):
                lengths = np.fromfile(self._staged.idx, "<i4", len(chunk), offset=HEADER.size + 4 * chunk.start)
                sizes = lengths.astype(np.int64) * dtype.itemsize
                ends = next_offset + np.cumsum(sizes)
                index.write((ends - sizes).astype("<i8").data)
                next_offset = int(ends[-1])
            for chunk in _chunks(self.documents + 1):
                index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)

    def _sort_hashes(self) -> None:
        self._hashes.close()
        if self.tokens < STORED_FROM_TOKENS:
            self._staged.hashes.unlink()
            return
        hashes = np.fromfile(self._staged.hashes, HASH)
        hashes.sort()
        is_first = np.append(True, hashes[1:] != hashes[:-1])
        with self._staged.hashes.open("wb") as file:
            for chunk in _chunks(len(hashes)):
                file.write(hashes[chunk.start : chunk.stop][is_first[chunk.start : chunk.stop]].data)

    def _publish(self) -> None:
        """Several renames are not atomic. With the index gone first and back last, no mixture can be opened."""
        staged, final = self._staged, self._final
        written = {draft: path for draft, path in zip(staged, final, strict=True) if draft.exists()}
        for draft in written:
            sync(draft)
        for path in (final.idx, final.mask, final.tokenizer, final.hashes):
            path.unlink(missing_ok=True)
        # The metadata comes first: by it, the next `prepare` knows the others as its own.
        for draft in sorted(written, key=lambda draft: (draft == staged.idx, draft != staged.metadata)):
            draft.replace(written[draft])


@contextmanager
def open_dataset(prefix: str, tokenizer: Tokenizer) -> Iterator[DatasetWriter]:
    """Until `commit`, everything is in a hidden folder beside the output, which is removed on leaving."""
    _require_replaceable(prefix)
    hidden = Path(prefix).with_name(f".{Path(prefix).name}.partial")
    try:
        with staging(hidden, prefix), ExitStack() as files:
            yield DatasetWriter(hidden, dataset_paths(prefix), tokenizer, files)
    except OSError as error:
        problem = f"cannot write {prefix}.bin and .idx: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise RunError(f"{problem} Free some space, or give --out on another disk.") from error
        raise InputError(f"{problem} Give --out in a folder that you can write to.") from error


def _checksum(path: Path) -> str:
    """Is empty for a file that the dataset does not have."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _chunks(count: int) -> Iterator[range]:
    for start in range(0, count, _INDEX_CHUNK_DOCUMENTS):
        yield range(start, min(start + _INDEX_CHUNK_DOCUMENTS, count))
