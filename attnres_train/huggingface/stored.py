"""The tensors in a folder's safetensors files, under any of the names that writers give them."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import unreadable
from attnres_train.files.settings import Settings, read_object
from attnres_train.files.tensors import open_tensors
from attnres_train.huggingface.added import DEPTH_TENSORS, read_name
from attnres_train.huggingface.kimi_k3 import PREDICTOR_PREFIXES, TEXT_PREFIX, VISION_PREFIXES, usual_spelling
from attnres_train.huggingface.mxfp4 import BLOCK, decode_mxfp4
from attnres_train.huggingface.names import Entry, in_family
from attnres_train.huggingface.notes import matches_checksum
from attnres_train.model.shapes import Shape

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_SCALE = "_scale_inv"
COPY_AGAIN = "Copy or export the folder again."


class _Packing(NamedTuple):
    """How a writer stores a matrix in MXFP4."""

    values: str  # the ending of their key
    scales: str
    density: int  # the values in one stored number


_FLOATS = ("F32", "BF16", "F16")
_PACKED = {"U8": _Packing(".weight_packed", ".weight_scale", 2), "U32": _Packing(".weight", ".scales", 8)}  # Kimi, MLX
_QKV = {".conv1d.weight": "conv1d", ".qkv_conv.conv.weight": "conv1d", ".qkv_proj.weight": "proj"}
_MLX_KEYS = ".embed_q.weight"


class Place(NamedTuple):
    """A stored tensor, or a box of one that fuses several."""

    file: str
    key: str
    shape: Shape
    dtype: str
    box: tuple[int | slice, ...] = ()  # along the first axes
    mxfp4_scales: "Place | None" = None
    head_values: "Place | None" = None  # MLA's, where this has only its keys

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "F8_E4M3"


class StoredTensors:
    """Opening reads only the files' headers. One file stays mapped at a time."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self._block = _fp8_block(settings)
        self._scales: dict[str, Place] = {}  # of each block of an FP8 matrix, by that matrix's key
        self._places: dict[str, Place] = {}
        self._open_file = ""
        self._reader = None
        self._notes: dict[str, str] = {}
        first = settings.number("num_hidden_layers")
        predictors = settings.number("num_nextn_predict_layers", "num_mtp_layers", least=0, default=0)
        unused = tuple(f"model.layers.{layer}." for layer in range(first, first + min(predictors, first)))
        self.has_predictors = False  # layers for multi-token prediction, which are left out
        self.has_vision = False  # and so is a vision tower
        by_key: dict[str, Place] = {}
        for file in _weight_files(folder):
            reader = self._open(file)
            for key in reader.keys():  # noqa: SIM118 (it cannot be iterated)
                if key.startswith(VISION_PREFIXES):
                    self.has_vision = True
                elif key.removeprefix(TEXT_PREFIX).startswith(unused + PREDICTOR_PREFIXES):
                    self.has_predictors = True
                elif not key.endswith(".rotary_emb.inv_freq"):  # older writers store what follows from the config
                    require(key not in by_key, f"{folder} holds {key} twice. {COPY_AGAIN}")
                    stored = reader.get_slice(key)
                    by_key[key] = Place(file, key, tuple(stored.get_shape()), stored.get_dtype())
        heads = settings.number("num_attention_heads")
        for place in _with_mlx_pairs_joined(self._with_mxfp4_scales(by_key) if _is_mxfp4(settings) else by_key):
            self._add(place, heads)

    def _with_mxfp4_scales(self, by_key: dict[str, Place]) -> dict[str, Place]:
        """Each packed matrix takes its scales, and its shape once it is decoded."""
        places = dict(by_key)
        for key, packed in by_key.items():
            if packed.dtype not in _PACKED or not key.endswith((ending := _PACKED[packed.dtype]).values):
                continue
            scales_key = key.removesuffix(ending.values) + ending.scales
            scales = places.pop(scales_key, None)
            shape = (*packed.shape[:-1], math.prod(packed.shape[-1:]) * ending.density)
            require(
                scales and scales.dtype == "U8" and scales.shape == (*shape[:-1], shape[-1] / BLOCK),
                f"{self.folder} must have {scales_key}, with a byte for each {BLOCK} values of {key}, as MXFP4 has. "
                f"{COPY_AGAIN}",
            )
            places[key] = packed._replace(shape=shape, mxfp4_scales=scales)
        return places

    def _add(self, stored: Place, heads: int) -> None:
        is_scaled = stored.mxfp4_scales or (stored.is_fp8 and self._block and len(stored.shape) == 2)
        require(
            stored.dtype in _FLOATS or is_scaled,
            f"{stored.key} in {self.folder / stored.file} is {stored.dtype}. Use weights in float32, bfloat16 or "
            "float16, or matrices in block-scaled FP8 or MXFP4 with their quantization_config.",
        )
        if self._block and stored.key.endswith(_SCALE):
            self._scales[stored.key.removesuffix(_SCALE)] = stored
            return
        for name, place in _unfused(stored, heads):
            require(name not in self._places, f"{self.folder} holds {stored.key} twice. {COPY_AGAIN}")
            self._places[name] = place

    def __contains__(self, name: str) -> bool:
        return in_family(name) in self._places

    def file_of(self, name: str) -> str:
        return self._places[in_family(name)].file

    def check(self, entries: Sequence[Entry]) -> None:
        """That the folder has exactly these. Axes of length 1 do not count: writers differ in them."""
        if missing := [entry.name for entry in entries if entry.name not in self]:
            raise InputError(f"{self.folder} lacks {_some(missing)}, which its config.json calls for. {COPY_AGAIN}")
        if extra := self._places.keys() - {in_family(entry.name) for entry in entries}:
            keys = sorted({self._places[name].key for name in extra})
            raise InputError(f"{self.folder} holds {_some(keys)}, which its config.json has no place for. {COPY_AGAIN}")
        scaled = {place.key: place.shape for place in self._places.values() if place.is_fp8}
        for key in scaled.keys() | self._scales.keys():
            blocks = tuple(-(-size // side) for size, side in zip(scaled.get(key, ()), self._block, strict=False))
            require(
                key in self._scales and self._scales[key].shape == blocks,
                f"{self.folder} must have {key} in FP8, and {key}{_SCALE} with a scale for each block. {COPY_AGAIN}",
            )
        for entry in entries:
            place = self._places[in_family(entry.name)]
            require(
                [size for size in place.shape if size != 1] == [size for size in entry.shape if size != 1],
                f"{self.folder / place.file} holds {entry.name} as {list(place.shape)}, but its config.json "
                f"calls for {list(entry.shape)}. {COPY_AGAIN}",
            )

    def read(self, name: str) -> tuple[Tensor, dict[str, str]]:
        """The tensor, and the notes of its file."""
        place = self._places[in_family(name)]
        values = self._values(place)
        if place.head_values:
            values = torch.cat([values.mT, self._values(place.head_values)], dim=1).flatten(0, 1)
        return values, self._notes

    def _values(self, place: Place) -> Tensor:
        if scales := place.mxfp4_scales:
            return decode_mxfp4(
                self._values(place._replace(mxfp4_scales=None)), self._values(scales._replace(box=place.box))
            )
        if place.box:  # never from an export, and so without a checksum
            part: Tensor = self._open(place.file).get_slice(place.key)[place.box]
            return part
        values: Tensor = self._open(place.file).get_tensor(place.key)
        require(
            matches_checksum(place.key, values, self._notes),
            f"{place.key} in {self.folder / place.file} does not match its checksum. {COPY_AGAIN}",
        )
        if place.is_fp8:
            scale = self._scales[place.key]
            rows, columns = (torch.arange(size) // side for size, side in zip(place.shape, self._block, strict=True))
            values = values.float().mul_(self._open(scale.file).get_tensor(scale.key)[rows][:, columns])
        return values

    def _open(self, file: str) -> Any:
        if file != self._open_file:
            path = self.folder / file
            try:
                reader = open_tensors(path)
            except (FileNotFoundError, IsADirectoryError):
                raise InputError(f"{path} is missing. {COPY_AGAIN}") from None
            except SafetensorError as error:
                raise InputError(f"{path} is cut short, or no safetensors file ({error}). {COPY_AGAIN}") from None
            except OSError as error:
                raise unreadable(path, error) from None
            self._open_file = file
            self._reader = reader
            self._notes = reader.metadata() or {}
        return self._reader


def _is_mxfp4(settings: Settings) -> bool:
    """Kimi's folders say so in the terms of compressed-tensors, and MLX in its own."""
    given = settings.section("quantization_config") or settings.section("quantization")
    return given.get("format") == "mxfp4-pack-quantized" or "mxfp4" in (given.get("quant_method"), given.get("mode"))


def _fp8_block(settings: Settings) -> list[int]:
    """The rows and columns that share a scale. Empty if nothing is in FP8."""
    given = settings.section("quantization_config")
    if not given or _is_mxfp4(settings):
        return []
    sides = given.get("weight_block_size")
    is_blocks = isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)
    key = "quant_method" if "quant_method" in given else min(given)
    settings.require_supported(
        f"quantization_config.{key}", given[key] == "fp8" and is_blocks, "none, mxfp4, or fp8 with a weight_block_size"
    )
    return list(given["weight_block_size"])


def _weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():  # transformers prefers it too
        return [SINGLE_FILE]
    require(
        (folder / INDEX).exists(),
        f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Only safetensors are read: `save_pretrained` writes them.",
    )
    places = read_object(folder / INDEX).get("weight_map")
    files = list(places.values()) if isinstance(places, dict) else []
    require(
        files and all(isinstance(file, str) and file == Path(file).name and file.isprintable() for file in files),
        f"{folder / INDEX} has no weight_map of files in that folder. {COPY_AGAIN}",
    )
    return sorted(set(files))


def _with_mlx_pairs_joined(by_key: dict[str, Place]) -> Iterator[Place]:
    """mlx-lm saves `kv_b_proj` as each head's keys [N, rank, D] and its values [N, D, rank]."""
    joined = dict(by_key)
    for key, keys in by_key.items():
        values = by_key.get(key.replace(".embed_q.", ".unembed_out.")) if key.endswith(_MLX_KEYS) else None
        if values and len(keys.shape) == 3 and (values.dtype in _FLOATS or values.mxfp4_scales):
            heads, rank, width = keys.shape
            if values.shape == (heads, width, rank):
                joined[key] = keys._replace(shape=(2 * heads * width, rank), head_values=values)
                del joined[values.key]
    return iter(joined.values())


def _unfused(place: Place, heads: int) -> Iterator[tuple[str, Place]]:
    """transformers and mlx-lm fuse a layer's convolutions and its experts, and can save them so."""
    key = place.key.removeprefix(TEXT_PREFIX)
    name = usual_spelling(in_family(key.removesuffix("_packed") if place.mxfp4_scales else key))
    shape = place.shape
    stem, _, last = name.rpartition(".")
    fused = next((ending for ending in _QKV if name.endswith(ending)), None)
    if place.head_values:
        yield name.replace(_MLX_KEYS, ".kv_b_proj.weight"), place
    elif name in DEPTH_TENSORS and len(shape) == 2:
        for read in range(shape[0]):
            yield read_name(read, shape[0], DEPTH_TENSORS[name]), place._replace(shape=shape[1:], box=(read,))
    elif last == "A_log" and len(shape) == 1 and shape[0] > heads:  # Kimi K3 pads it
        yield name, place._replace(shape=(heads,), box=(slice(heads),))
    elif ".switch_mlp." in name and len(shape) == 3:
        for expert in range(shape[0]):
            yield name.replace(".switch_mlp.", f".experts.{expert}."), place._replace(shape=shape[1:], box=(expert,))
    elif fused and len(shape) > 1 and shape[0] % 3 == 0 and not place.is_fp8:
        rows = shape[0] // 3
        for i, part in enumerate("qkv"):
            box = (slice(i * rows, (i + 1) * rows),)
            yield (
                name.replace(fused, f".{part}_{_QKV[fused]}.weight"),
                place._replace(shape=(rows, *shape[1:]), box=box),
            )
    elif last in ("gate_up_proj", "down_proj") and len(shape) == 3:
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
        rows = -(-shape[1] // len(parts))  # rounded up, so that a row too many shows in the shape
        for expert in range(shape[0]):
            for i, part in enumerate(parts):
                span = range(shape[1])[i * rows : (i + 1) * rows]
                piece = place._replace(shape=(len(span), shape[2]), box=(expert, slice(span.start, span.stop)))
                yield f"{stem}.{expert}.{part}.weight", piece
    else:
        yield name, place


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
