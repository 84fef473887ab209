"""The tensors in a folder's safetensors files, under any of the names that writers give them."""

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
from attnres_train.huggingface.names import Entry, in_family
from attnres_train.huggingface.notes import matches_checksum
from attnres_train.model.shapes import Shape

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_SCALE = "_scale_inv"
COPY_AGAIN = "Copy or export the folder again."


class Place(NamedTuple):
    """A stored tensor, or a box of one that fuses several."""

    file: str
    key: str
    shape: Shape
    box: tuple[int | slice, ...] = ()
    is_fp8: bool = False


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
        self.has_predictors = False  # DeepSeek's layers for multi-token prediction, which are left out
        for file in _weight_files(folder):
            reader = self._open(file)
            for key in reader.keys():  # noqa: SIM118 (it cannot be iterated)
                if key.startswith(unused):
                    self.has_predictors = True
                elif not key.endswith(".rotary_emb.inv_freq"):  # older writers store what follows from the config
                    stored = reader.get_slice(key)
                    self._add(
                        Place(file, key, tuple(stored.get_shape()), is_fp8=stored.get_dtype() == "F8_E4M3"),
                        stored.get_dtype(),
                    )

    def _add(self, stored: Place, dtype: str) -> None:
        require(
            dtype in ("F32", "BF16", "F16") or (stored.is_fp8 and self._block and len(stored.shape) == 2),
            f"{stored.key} in {self.folder / stored.file} is {dtype}. Use weights in float32, bfloat16 or float16, or "
            "matrices in block-scaled FP8 with their quantization_config.",
        )
        if self._block and stored.key.endswith(_SCALE):
            self._scales[stored.key.removesuffix(_SCALE)] = stored
            return
        for name, place in _unfused(stored):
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
        if place.box:  # never from an export, and so without a checksum
            return self._open(place.file).get_slice(place.key)[place.box], self._notes
        values: Tensor = self._open(place.file).get_tensor(place.key)
        require(
            matches_checksum(place.key, values, self._notes),
            f"{place.key} in {self.folder / place.file} does not match its checksum. {COPY_AGAIN}",
        )
        if place.is_fp8:
            scale = self._scales[place.key]
            rows, columns = (torch.arange(size) // side for size, side in zip(place.shape, self._block, strict=True))
            values = values.float().mul_(self._open(scale.file).get_tensor(scale.key)[rows][:, columns])
        return values, self._notes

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


def _fp8_block(settings: Settings) -> list[int]:
    """The rows and columns that share a scale. Empty if nothing is quantized."""
    given = settings.section("quantization_config")
    if not given:
        return []
    sides = given.get("weight_block_size")
    is_blocks = isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)
    key = "quant_method" if "quant_method" in given else min(given)
    settings.require_supported(
        f"quantization_config.{key}", given[key] == "fp8" and is_blocks, "none, or fp8 with a weight_block_size"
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


def _unfused(place: Place) -> Iterator[tuple[str, Place]]:
    """transformers fuses a layer's convolutions and its experts, and can save them so."""
    name = in_family(place.key)
    shape = place.shape
    stem, _, last = name.rpartition(".")
    if name.endswith(".conv1d.weight") and len(shape) == 3 and shape[0] % 3 == 0:
        rows = shape[0] // 3
        for i, part in enumerate("qkv"):
            box = (slice(i * rows, (i + 1) * rows),)
            yield name.replace(".conv1d.", f".{part}_conv1d."), place._replace(shape=(rows, *shape[1:]), box=box)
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
