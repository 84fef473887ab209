"""Writes a trained model as a Hugging Face folder, with one shard in memory at a time."""

import math
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import CONFIG, as_json, write_folder
from attnres_train.files.disk import staging, sync, writing
from attnres_train.files.tensors import write_tensors
from attnres_train.huggingface.families import FAMILIES
from attnres_train.huggingface.layout import FolderLayout
from attnres_train.huggingface.names import Entry, in_family
from attnres_train.huggingface.notes import checksum_note, query_note
from attnres_train.huggingface.stored import INDEX
from attnres_train.huggingface.tokenizer import exported_tokenizer, keeping_its_rules
from attnres_train.huggingface.weights import Weights

SHARD_BYTES = 4 * 10**9  # a larger tensor gets a shard to itself


def write_model(weights: Weights, tokenizer: Tokenizer, layout: FolderLayout, dtype: str, out: Path) -> None:
    trained = weights.trained
    files, token_ids = exported_tokenizer(trained, tokenizer)
    settings: dict[str, Any] = (
        layout.settings | token_ids | {"dtype": dtype, "max_position_embeddings": trained.context_length}
    )
    tensors = weights.entries(with_head=not settings["tie_word_embeddings"])
    if family := FAMILIES.get(settings["model_type"]):
        kept = (entry for entry in tensors if family.has_router_bias or not entry.is_router_bias)
        tensors = [replace(entry, name=in_family(entry.name)) for entry in kept]
    tensors = [replace(entry, name=entry.name.replace("block_sparse_moe", layout.moe_module)) for entry in tensors]
    files = keeping_its_rules(files, settings["model_type"])
    with new_folder(out) as draft:
        index = _write_weights(weights, tensors, layout.factors, getattr(torch, dtype), draft)
        write_folder({**files, CONFIG: as_json(settings), INDEX: as_json(index)}, draft)
        for code in layout.code:
            shutil.copyfile(code, draft / code.name)


def _write_weights(
    weights: Weights, tensors: Sequence[Entry], factors: Mapping[str, float], dtype: torch.dtype, folder: Path
) -> dict[str, Any]:
    """Returns the index."""
    dtypes = {entry.name: torch.float32 if entry.needs_float32 else dtype for entry in tensors}
    sizes = {entry.name: math.prod(entry.shape) * dtypes[entry.name].itemsize for entry in tensors}
    shards = _pack(tensors, sizes)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(weights, shard, factors, dtypes, folder / file)
        places |= {entry.name: file for entry in shard}
    return {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}


def _pack(tensors: Sequence[Entry], sizes: Mapping[str, int]) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0
    for entry in tensors:
        if sizes[entry.name] > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(entry)
        room -= sizes[entry.name]
    return shards


def _write_shard(
    weights: Weights,
    shard: Sequence[Entry],
    factors: Mapping[str, float],
    dtypes: Mapping[str, torch.dtype],
    path: Path,
) -> None:
    tensors = {}
    notes = {"format": "pt"}
    scale = weights.trained.config.residual.logit_scale
    for entry in shard:
        values = weights.read(entry, factors)
        if entry.is_query and scale != 1:  # Kimi's convention has no key for the scale
            notes |= query_note(entry.name, values)
            values = values * scale
        tensors[entry.name] = values = values.to(dtypes[entry.name])
        weights.require_finite(values, entry)
        notes |= checksum_note(entry.name, values)
    write_tensors(path, tensors, notes)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A draft that becomes `out` once it is whole and on disk."""
    target = Path(os.path.realpath(out))
    with ExitStack() as stack:
        try:
            _require_replaceable(target, out)
            home = next(folder for folder in target.parents if folder.exists())
            hidden = home / f".export-{zlib.crc32(bytes(target)):08x}.partial"
            stack.enter_context(staging(hidden, out))
            for leftover in hidden.glob("draft-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            draft = hidden / f"draft-{secrets.token_hex(4)}"  # even without locks, two exports must not mix
            draft.mkdir()
        except OSError as error:
            raise InputError(f"--out {out} cannot be written: {error.strerror}. Choose another folder.") from None
        with writing(out):
            yield draft
            for path in (*draft.rglob("*"), draft):
                sync(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(target)
            sync(target.parent)


def _require_replaceable(target: Path, out: Path) -> None:
    """By a rename, which cannot replace a folder with files in it."""
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"--out {out} exists, and is not an empty folder. Choose a new one, or delete it first.",
    )
    require(
        not (target.is_mount() or target == Path.cwd()),
        f"--out {out} is a mount point or the current folder, and cannot be replaced. Use {out / 'model'}.",
    )
