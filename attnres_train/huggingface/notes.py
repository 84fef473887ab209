"""What an export notes about each tensor in its file's metadata. Other readers ignore it, and saving again drops it."""

from base64 import b64decode, b64encode
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from attnres_train.files.tensors import checksum


def checksum_note(name: str, stored: Tensor) -> dict[str, str]:
    return {f"crc32/{name}": str(checksum(stored))}


def matches_checksum(name: str, stored: Tensor, notes: Mapping[str, str]) -> bool:
    """True for a tensor without one."""
    return f"crc32/{name}" not in notes or checksum_note(name, stored).items() <= notes.items()


def query_note(name: str, unscaled: Tensor) -> dict[str, str]:
    """A stored query includes the logit scale, and no division undoes the rounding of that product."""
    return {f"unscaled/{name}": b64encode(unscaled.numpy().astype("<f4").tobytes()).decode()}


def unscaled_query(name: str, stored: Tensor, logit_scale: float, notes: Mapping[str, str]) -> Tensor:
    """A query that gives the stored one's logits under `logit_scale`: the very one that was exported, if that does."""
    try:
        noted = torch.tensor(np.frombuffer(b64decode(notes[f"unscaled/{name}"]), "<f4")).view(stored.shape)
    except (KeyError, ValueError, RuntimeError):
        return stored.float() / logit_scale
    return noted if torch.equal((noted * logit_scale).to(stored.dtype), stored) else stored.float() / logit_scale
