"""The tensors in a folder's safetensors files, under the names of the released Kimi Linear."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import unreadable
from attnres_train.files.tensors import open_tensors
from attnres_train.huggingface.names import Entry
from attnres_train.huggingface.notes import matches_checksum
from attnres_train.model.shapes import Shape

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
COPY_AGAIN = "Copy or export the folder again."


class Place(NamedTuple):
    """A stored tensor, or a box of one that fuses several."""

    file: str
    key: str
    shape: Shape
    box: tuple[int | slice, ...] = ()


class StoredTensors:
    """Opening reads only the files' headers. One file stays mapped at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, Place] = {}
        self._open_file = ""
        self._reader = None
        self._notes: dict[str, str] = {}
        for file in _weight_files(folder):
            reader = self._open(file)
            for key in reader.keys():  # noqa: SIM118 (it cannot be iterated)
                stored = reader.get_slice(key)
                require(
                    stored.get_dtype() in ("F32", "BF16", "F16"),
                    f"{key} in {folder / file} is {stored.get_dtype()}. Use weights in float32, bfloat16 or float16.",
                )
                for name, place in _unfused(Place(file, key, tuple(stored.get_shape()))):
                    require(name not in self._places, f"{folder} holds {key} twice. {COPY_AGAIN}")
                    self._places[name] = place

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._places

    def file_of(self, name: str) -> str:
        return self._places[_plain(name)].file

    def check(self, entries: Sequence[Entry]) -> None:
        """That the folder has exactly these. Axes of length 1 do not count: writers differ in them."""
        if missing := [entry.name for entry in entries if entry.name not in self]:
            raise InputError(f"{self.folder} lacks {_some(missing)}, which its config.json calls for. {COPY_AGAIN}")
        if extra := self._places.keys() - {_plain(entry.name) for entry in entries}:
            keys = sorted({self._places[name].key for name in extra})
            raise InputError(f"{self.folder} holds {_some(keys)}, which its config.json has no place for. {COPY_AGAIN}")
        for entry in entries:
            place = self._places[_plain(entry.name)]
            require(
                [size for size in place.shape if size != 1] == [size for size in entry.shape if size != 1],
                f"{self.folder / place.file} holds {entry.name} as {list(place.shape)}, but its config.json "
                f"calls for {list(entry.shape)}. {COPY_AGAIN}",
            )

    def read(self, name: str) -> tuple[Tensor, dict[str, str]]:
        """The tensor, and the notes of its file."""
        place = self._places[_plain(name)]
        values: Tensor = self._open(place.file).get_tensor(place.key)
        require(
            matches_checksum(place.key, values, self._notes),
            f"{place.key} in {self.folder / place.file} does not match its checksum. {COPY_AGAIN}",
        )
        return values[place.box], self._notes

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


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, IsADirectoryError) as error:
        raise InputError(f"{path} is no valid JSON ({error}). Correct it, or copy it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no JSON object. Correct it, or copy it again.")
    return content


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


def _plain(name: str) -> str:
    """transformers has other names for two modules, and `save_pretrained` may write either."""
    return name.replace(".block_sparse_moe.", ".mlp.").replace(".forget_gate.", ".")


def _unfused(place: Place) -> Iterator[tuple[str, Place]]:
    """transformers fuses a layer's convolutions and its experts, and can save them so."""
    name = _plain(place.key)
    shape = place.shape
    stem, _, last = name.rpartition(".")
    if name.endswith(".conv1d.weight") and len(shape) == 3 and shape[0] % 3 == 0:
        rows = shape[0] // 3
        for i, part in enumerate("qkv"):
            box = (slice(i * rows, (i + 1) * rows),)
            yield name.replace(".conv1d.", f".{part}_conv1d."), place._replace(shape=(rows, *shape[1:]), box=box)
    elif last in ("gate_up_proj", "down_proj") and len(shape) == 3:
        parts = ("w1", "w3") if last == "gate_up_proj" else ("w2",)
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
