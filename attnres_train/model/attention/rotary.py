"""Rotary positions. Shapes: S positions, B sequences, N heads, D head width."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from attnres_parallel.fusion import fusable


def rotate(tensor: Tensor, base: float, positions: Tensor | None = None) -> Tensor:
    """[S, B, N, D]. Channel i turns with channel i + D/2, as in Hugging Face's models.

    `positions` is [S, B]. Without it, every sequence starts at 0.
    """
    if positions is None:
        return _turn(tensor, *_rotations_from_zero(len(tensor), tensor.shape[-1], base, tensor.device))
    return _turn(tensor, *_rotations(positions, tensor.shape[-1], base))


@fusable()
def _turn(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = tensor.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(tensor.dtype)


@lru_cache(maxsize=4)
def _rotations_from_zero(count: int, width: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    return _rotations(torch.arange(count, device=device).unsqueeze(1), width, base)


def _rotations(positions: Tensor, width: int, base: float) -> tuple[Tensor, Tensor]:
    """[S, B, 1, D/2] in float32. The angles need float64: they grow with the position."""
    angles = positions[:, :, None, None] * _frequencies(width, base, positions.device)
    return angles.cos().float(), angles.sin().float()


@cache
def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    frequencies: Tensor = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return frequencies.to(device)
