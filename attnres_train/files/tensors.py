"""safetensors files, as checkpoints and Hugging Face folders both write and check them."""

import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attnres_train.files.disk import sync, writing


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with writing(path):
        try:
            save_file(tensors, path, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        # safetensors makes its files private. Whoever may read the folder should be able to read them.
        path.chmod(path.parent.stat().st_mode & 0o666)
        sync(path)


def open_tensors(path: Path) -> Any:
    """Raises OSError for a file that cannot be opened, and SafetensorError for one that is damaged."""
    path.open("rb").close()  # safetensors calls every file that it cannot open missing
    return safe_open(path, "pt")


def checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def is_finite(values: Tensor) -> bool:
    """By its extremes, which NaN spoils too. `isfinite` would make copies of the tensor."""
    return all(end.isfinite() for end in values.aminmax())
