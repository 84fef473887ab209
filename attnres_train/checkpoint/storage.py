"""One checkpoint's files. Reading them runs no code, and any layout can read what any other wrote."""

import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.progress import Progress
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.tokenizer_files import ARCHIVE, TokenizerArchive
from attnres_train.files.disk import replace_bytes, replace_text, require_format, unreadable
from attnres_train.files.remote import AnyPath
from attnres_train.files.tensors import checksum, open_tensors, write_tensors

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MODEL_KINDS = ("weight/", "buffer/")  # the tensors that make the model; the others serve its training


class UnusableCheckpointError(InputError):
    """An earlier checkpoint of the run may still serve."""


class DamagedCheckpointError(UnusableCheckpointError):
    """A checkpoint's file is missing, cut short or changed."""


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, stored in `file` under the tensor's name."""

    name: str
    full_shape: list[int]
    start: list[int]
    shape: list[int]
    file: str
    crc32: int


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's JSON file: the run's state, its configuration, its data, and where each tensor lies."""

    progress: Progress
    config: dict[str, Any]
    data: list[dict[str, Any]]
    chunks: list[Chunk]
    averaged: list[str] = field(default_factory=list)  # the checkpoints whose mean it is. It then has only weights
    # Of its tokenizer.zip. It is 0 if `bytes` needs none, and None in format version 1, which had no such file.
    tokenizer_crc32: int | None = None

    @property
    def tokenizers(self) -> list[TokenizerIdentity]:
        """As the files of its training data name theirs, without repeats."""
        found = (metadata for source in self.data for metadata in source["metadata"] if metadata)
        keys = ("tokenizer", "vocab_size", "eod_id", "tokenizer_fingerprint")
        return list(dict.fromkeys(TokenizerIdentity(*(metadata.get(key, "") for key in keys)) for metadata in found))

    def write(self, folder: AnyPath) -> None:
        content = vars(self) | {"progress": asdict(self.progress), "chunks": [vars(chunk) for chunk in self.chunks]}
        crc32 = zlib.crc32(json.dumps(content).encode())
        replace_text(folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, "crc32": crc32} | content))

    @classmethod
    def read(cls, folder: AnyPath) -> "Manifest":
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version")
            require_format(path, version, FORMAT_VERSION)
            if content.pop("crc32") != zlib.crc32(json.dumps(content).encode()):
                raise DamagedCheckpointError(f"{path} does not match its checksum")
            chunks = [Chunk(**chunk) for chunk in content["chunks"]]
            if version == 1:
                progress = Progress.from_version_1(content["progress"], content["config"]["train"]["seq_len"])
            else:
                progress = Progress.from_json(content["progress"])
            optional = {key: content[key] for key in ("averaged", "tokenizer_crc32") if key in content}
            return cls(progress, content["config"], content["data"], chunks, **optional)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{path} cannot be read ({error})") from None
        except OSError as error:
            raise unreadable(path, error) from None


def write_archive(folder: AnyPath, stored: bytes) -> int:
    """Returns the manifest's `tokenizer_crc32`."""
    if stored:
        replace_bytes(folder / ARCHIVE, stored)
    return zlib.crc32(stored)


def read_archive(folder: AnyPath, crc32: int) -> TokenizerArchive:
    if not crc32:
        return TokenizerArchive()
    path = folder / ARCHIVE
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if zlib.crc32(stored) != crc32:
        raise DamagedCheckpointError(f"{path} does not match its checksum")
    return TokenizerArchive.from_bytes(stored, path)


def write_shards(path: AnyPath, shards: Sequence[Shard]) -> list[Chunk]:
    """A file holds one box of a tensor. Further boxes go into files beside it, such as NAME.1.safetensors."""
    files: defaultdict[AnyPath, dict[str, Tensor]] = defaultdict(dict)
    chunks = []
    earlier = Counter[str]()
    for name, full_shape, start, values, _ in shards:
        file = path.parent / path.name.replace(".", f".{earlier[name]}.", 1) if earlier[name] else path
        files[file][name] = values
        earlier[name] += 1
        chunks.append(Chunk(name, list(full_shape), list(start), list(values.shape), file.name, checksum(values)))
    for file, tensors in files.items():
        write_tensors(file, tensors)
    return chunks


def chunks_by_name(chunks: Iterable[Chunk]) -> dict[str, list[Chunk]]:
    by_name: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        by_name.setdefault(chunk.name, []).append(chunk)
    return by_name


def read_shards(folder: AnyPath, chunks: Iterable[Chunk], shards: Sequence[Shard]) -> None:
    """Fills each shard from the chunks that overlap it."""
    by_name = chunks_by_name(chunks)
    files: dict[str, Any] = {}
    for shard in shards:
        if shard.is_optional and shard.name not in by_name:
            continue
        filled = 0
        for chunk in by_name.get(shard.name, []):
            require(
                tuple(chunk.full_shape) == shard.full_shape,
                f"{folder} holds {shard.name} as {chunk.full_shape}, but the model needs {list(shard.full_shape)}.",
            )
            low = [max(ends) for ends in zip(shard.start, chunk.start, strict=True)]
            high = [min(box.stop, at + size) for box, at, size in zip(shard.box, chunk.start, chunk.shape, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                overlap = _read_chunk(folder, chunk, files)[_box(low, high, chunk.start)]
                shard.values[_box(low, high, shard.start)] = overlap
                filled += overlap.numel()
        require(filled == math.prod(shard.values.shape), f"{folder} lacks {shard.name}, or part of it.")


def _read_chunk(folder: AnyPath, chunk: Chunk, files: dict[str, Any]) -> Tensor:
    path = folder / Path(chunk.file).name
    try:
        if chunk.file not in files:
            files[chunk.file] = open_tensors(path)
        values: Tensor = files[chunk.file].get_tensor(chunk.name)
    except (FileNotFoundError, SafetensorError) as error:
        raise DamagedCheckpointError(f"{path} cannot be read ({error})") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if (list(values.shape), values.dtype, checksum(values)) != (chunk.shape, torch.float32, chunk.crc32):
        raise DamagedCheckpointError(f"{chunk.name} in {path} does not match its checksum")
    return values


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for a, b, at in zip(low, high, origin, strict=True))
