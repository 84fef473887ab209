"""Rotary positions. Shapes: S positions, B sequences, N heads, D head width."""

from functools import lru_cache

import torch
from torch import Tensor


def rotate(tensor: Tensor, base: float) -> Tensor:
    """[S, B, N, D]. Channel i turns with channel i + D/2, as in Hugging Face's models."""
    cos, sin = _rotations(len(tensor), tensor.shape[-1], base, tensor.device)
    first, second = tensor.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(tensor.dtype)


@lru_cache(maxsize=4)
def _rotations(positions: int, width: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """[S, 1, 1, D/2] in float32. The angles need float64: they grow with the position."""
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)[:, None, None]
    return angles.cos().to(device, torch.float32), angles.sin().to(device, torch.float32)
