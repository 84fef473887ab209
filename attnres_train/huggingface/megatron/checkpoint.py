"""The files of a checkpoint in Megatron's format `torch_dist`, from any layout."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.huggingface.megatron.pickles import torch_unpickled, unpickled

if TYPE_CHECKING:
    from torch import Tensor

_METADATA, _TRACKER, _COMMON = ".metadata", "latest_checkpointed_iteration.txt", "common.pt"
_MODEL = ("embedding.", "decoder.", "output_layer.", "mtp.")
_DAMAGE = (pickle.UnpicklingError, zipfile.BadZipFile, EOFError, LookupError, AttributeError, TypeError, ValueError)


class _Blob(NamedTuple):
    """What `torch.save` wrote for one chunk, within a rank's file."""

    file: str
    offset: int
    length: int


def find_iteration(folder: Path) -> Path | None:
    """Returns `folder` if it is one iteration's, or the newest iteration if it is a run's `--save`."""
    if not (folder / _TRACKER).is_file():
        return folder if (folder / _METADATA).is_file() else None
    with _reading(folder / _TRACKER):
        newest = (folder / _TRACKER).read_text(encoding="utf-8").strip()
        path = folder / (newest if newest == "release" else f"iter_{int(newest):07d}")
    require(
        (path / _METADATA).is_file(),
        f"{path} is missing, or not in Megatron's format torch_dist. Its --ckpt-convert-format converts to that.",
    )
    return path


class MegatronCheckpoint:
    """Opening reads only the metadata. `shapes` has the model's tensors, whose first axes may be layers and experts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, dict[tuple[int, ...], tuple[int, ...]]] = {}  # each one's sizes, by its offsets
        self._blobs: dict[tuple[str, tuple[int, ...]], _Blob] = {}
        self._by_index: dict[tuple[str, int], dict[tuple[int, ...], list[tuple[int, ...]]]] = {}
        with _reading(folder / _METADATA):
            metadata = unpickled((folder / _METADATA).read_bytes()).fields
            for key, stored in metadata["state_dict_metadata"].items():
                if key.startswith(_MODEL) and "chunks" in stored.fields:
                    self.shapes[key] = _size(stored.fields["size"])
                    chunks = (chunk.fields for chunk in stored.fields["chunks"])
                    self._chunks[key] = {_size(chunk["offsets"]): _size(chunk["sizes"]) for chunk in chunks}
            for index, place in metadata["storage_data"].items():
                file, offset, length = (place.fields[name] for name in ("relative_path", "offset", "length"))
                offsets = index.fields.get("offset")
                key = index.fields["fqn"], _size(offsets) if offsets else ()
                self._blobs[key] = _Blob(Path(file).name, offset, length)

    def arguments(self) -> dict[str, Any]:
        """Returns the script's arguments. Newer releases store them among the chunks."""
        blob = next((blob for (key, _), blob in self._blobs.items() if key.startswith("common_state")), None)
        with _reading(self.folder / (blob.file if blob else _COMMON)):
            common = torch_unpickled(self._bytes_of(blob) if blob else (self.folder / _COMMON).read_bytes())
            arguments = (common[0] if isinstance(common, list) else common).get("args")
            require(arguments, f"{self.folder} records no arguments, so its model is unknown. Megatron-LM saves them.")
            return dict(arguments.fields)

    def read(self, key: str, index: tuple[int, ...] = ()) -> "Tensor":
        """Returns the tensor at `index` along the first axes, in float32."""
        import torch

        axes = len(index)
        if (key, axes) not in self._by_index:
            grouped = self._by_index[key, axes] = {}
            for offsets in self._chunks[key]:
                grouped.setdefault(offsets[:axes], []).append(offsets)
        whole = torch.full(self.shapes[key][axes:], torch.nan)  # so that a hole shows
        for offsets in self._by_index[key, axes].get(index, []):
            sizes = self._chunks[key][offsets][axes:]
            box = tuple(slice(start, start + size) for start, size in zip(offsets[axes:], sizes, strict=True))
            with _reading(self.folder / _METADATA):
                blob = self._blobs[key, offsets]
            with _reading(self.folder / blob.file, RuntimeError):
                whole[box] = torch.load(io.BytesIO(self._bytes_of(blob)), "cpu", weights_only=True).reshape(sizes)
        return whole

    def _bytes_of(self, blob: _Blob) -> bytes:
        with (self.folder / blob.file).open("rb") as file:
            file.seek(blob.offset)
            return file.read(blob.length)


def _size(record: Any) -> tuple[int, ...]:
    """A `torch.Size` is pickled as a call with one tuple."""
    return tuple(map(int, record.arguments[0]))


@contextmanager
def _reading(path: Path, *others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Copy the checkpoint again.") from None
    except _DAMAGE + others:
        raise InputError(f"{path} is damaged, or not Megatron's. Copy the checkpoint again, or name another.") from None
