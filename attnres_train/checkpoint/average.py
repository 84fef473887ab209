"""The mean of several checkpoints' weights, as a checkpoint without optimizer state. It takes a tensor at a time."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.ancestry import ancestor_of, require_related
from attnres_train.checkpoint.storage import (
    MODEL_KINDS,
    Chunk,
    chunks_by_name,
    read_shards,
    write_archive,
    write_shards,
)
from attnres_train.checkpoint.trained import Trained, reading
from attnres_train.config.traits import Affects
from attnres_train.config.typed import as_plain, flatten
from attnres_train.data.position import joined_splits
from attnres_train.files.disk import require_writable, staging, sync, writing
from attnres_train.files.tensors import is_finite
from attnres_train.schema.keys import traits_of

FILE_BYTES = 2**31


def write_average(checkpoints: Sequence[Trained], out: Path) -> None:
    """The result has the step and configuration of the latest."""
    latest = max(checkpoints, key=_tokens_behind)
    for checkpoint in checkpoints:
        _require_alike(checkpoint, latest)
        require_related(checkpoint, latest)
    require_writable(out, f"--out {out}")
    require(not out.exists() or not any(out.iterdir()), f"--out {out} is not empty. Give a new folder.")
    out = out.resolve()
    work = out.with_name(f".{out.name}.partial")
    with writing(out), staging(work, out):
        draft = work / "checkpoint"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        chunks: list[Chunk] = []
        for number, shards in enumerate(_in_files(_means(checkpoints))):
            chunks += write_shards(draft / f"part_{number:05d}.safetensors", shards)
        with reading(latest.path):
            crc32 = write_archive(draft, latest.archive.to_bytes())
        splits = joined_splits(*(checkpoint.manifest.progress.splits for checkpoint in checkpoints))
        progress = replace(latest.manifest.progress, splits=splits, ancestor=ancestor_of(latest.manifest))
        averaged = [str(checkpoint.path) for checkpoint in checkpoints]
        replace(latest.manifest, progress=progress, chunks=chunks, averaged=averaged, tokenizer_crc32=crc32).write(
            draft
        )
        sync(draft)
        draft.replace(out)


def _tokens_behind(checkpoint: Trained) -> float:
    """Steps would not do, since `checkpoint.init_from` counts them from 0 again."""
    progress = checkpoint.manifest.progress
    return progress.tokens + (progress.inherited or {}).get("tokens", 0)


def _require_alike(one: Trained, other: Trained) -> None:
    ours, theirs = (flatten(as_plain(checkpoint.config)) for checkpoint in (one, other))
    for key in ours | theirs:
        require(
            ours.get(key) == theirs.get(key) or Affects.FUNCTION not in traits_of(key),
            f"{one.path} has {key}={ours.get(key)}, and {other.path} has {key}={theirs.get(key)}, so their weights "
            "mean different things. Average checkpoints of one model.",
        )
    for tokenizer in one.tokenizers:
        for difference in filter(None, map(tokenizer.difference, other.tokenizers)):
            raise InputError(f"{one.path} and {other.path} have different tokenizers: {difference}. Leave one out.")


def _means(checkpoints: Sequence[Trained]) -> Iterator[Shard]:
    stored = [_by_name(checkpoint) for checkpoint in checkpoints]
    for name, (first, *_) in stored[0].items():
        if not all(name in tensors for tensors in stored):  # only some of them predict further tokens
            continue
        shape = tuple(first.full_shape)
        shard = Shard(name, shape, (0,) * len(shape), torch.empty(shape))
        total = torch.zeros(shape, dtype=torch.float64)
        for checkpoint, chunks in zip(checkpoints, stored, strict=True):
            with reading(checkpoint.path):
                read_shards(checkpoint.path, chunks[name], [shard])
            require(is_finite(shard.values), f"{name} in {checkpoint.path} is not finite. Leave that checkpoint out.")
            total += shard.values
        yield shard._replace(values=(total / len(checkpoints)).float())


def _by_name(checkpoint: Trained) -> dict[str, list[Chunk]]:
    return chunks_by_name(chunk for chunk in checkpoint.manifest.chunks if chunk.name.startswith(MODEL_KINDS))


def _in_files(shards: Iterator[Shard]) -> Iterator[list[Shard]]:
    held: list[Shard] = []
    size = 0
    for shard in shards:
        if held and size + shard.values.nbytes > FILE_BYTES:
            yield held
            held = []
            size = 0
        held.append(shard)
        size += shard.values.nbytes
    yield held
