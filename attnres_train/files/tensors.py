"""safetensors files, as checkpoints and Hugging Face folders both write and check them."""

import json
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attnres_train.files.disk import sync, writing
from attnres_train.files.remote import AnyPath, Remote


def write_tensors(path: AnyPath, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    if isinstance(path, Remote):
        with writing(path), TemporaryDirectory() as folder:
            write_tensors(Path(folder, path.name), tensors, metadata)
            path.upload(Path(folder, path.name))
        return
    with writing(path):
        try:
            save_file(tensors, path, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        # safetensors makes its files private. Whoever may read the folder should be able to read them.
        path.chmod(path.parent.stat().st_mode & 0o666)
        sync(path)


def open_tensors(path: AnyPath) -> Any:
    """Raises OSError for a file that cannot be opened, and SafetensorError for one that is damaged."""
    if isinstance(path, Remote):
        return _RemoteTensors(path)
    path.open("rb").close()  # safetensors calls every file that it cannot open missing
    return safe_open(path, "pt")


class _RemoteTensors:
    """Fetches only the tensors that are asked for. They are a checkpoint's, and so float32."""

    def __init__(self, path: Remote) -> None:
        self._path = path
        self._size = path.size()
        self._start = 8 + int.from_bytes(self._read(0, 8), "little")
        try:
            self._header = json.loads(self._read(8, self._start))
        except ValueError as error:
            raise SafetensorError(f"its header is damaged: {error}") from None

    def get_tensor(self, name: str) -> Tensor:
        try:
            first, stop = (self._start + offset for offset in self._header[name]["data_offsets"])
            return torch.frombuffer(bytearray(self._read(first, stop)), dtype=torch.float32).view(
                self._header[name]["shape"]
            )
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise SafetensorError(f"its header is damaged at {name}: {error}") from None

    def _read(self, first: int, stop: int) -> bytes:
        if stop > self._size:
            raise SafetensorError("it is cut short")
        return self._path.read_bytes(first, stop)


def checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def is_finite(values: Tensor) -> bool:
    """By its extremes, which NaN spoils too. `isfinite` would make copies of the tensor."""
    return all(end.isfinite() for end in values.aminmax())
