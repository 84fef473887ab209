"""Rotary positions. Shapes: S positions, B sequences, N heads, D head width."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.rope import Rope


def rotate(tensor: Tensor, rope: Rope, positions: Tensor | None = None) -> Tensor:
    """[S, B, N, D]. Channel i turns with channel i + D/2, as in Hugging Face's models.

    `positions` is [S, B]. Without it, every sequence starts at 0.
    """
    if positions is None:
        return _turn(tensor, *_rotations_from_zero(len(tensor), tensor.shape[-1], rope, tensor.device))
    return _turn(tensor, *_rotations(positions, tensor.shape[-1], rope))


def rotate_first_heads(tensor: Tensor, rope: Rope, heads: int) -> Tensor:
    """`rotate` from position 0, leaving the other heads as they are: one pass for queries, keys and values."""
    return _turn_first_heads(tensor, *_rotations_from_zero(len(tensor), tensor.shape[-1], rope, tensor.device), heads)


@fusable()
def _turn_first_heads(tensor: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    turns = torch.arange(tensor.shape[2], device=tensor.device).unsqueeze(1) < heads
    return _turn(tensor, cos.where(turns, 1.0), sin.where(turns, 0.0))


@fusable()
def _turn(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = tensor.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(tensor.dtype)


@lru_cache(maxsize=4)  # an engine has at most two, so none is dropped while a CUDA graph reads it
def _rotations_from_zero(count: int, width: int, rope: Rope, device: torch.device) -> tuple[Tensor, Tensor]:
    return _rotations(torch.arange(count, device=device).unsqueeze(1), width, rope)


def _rotations(positions: Tensor, width: int, rope: Rope) -> tuple[Tensor, Tensor]:
    """[S, B, 1, D/2] in float32. The angles need float64: they grow with the position."""
    angles = positions[:, :, None, None] * _frequencies(width, rope, positions.device)
    amplitude = rope.scaling.amplitude
    return (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()


@cache
def _frequencies(width: int, rope: Rope, device: torch.device) -> Tensor:
    frequencies: Tensor = rope.base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    slowdowns = [rope.slowdown(pair, width) for pair in range(width // 2)]
    return (frequencies * frequencies.new_tensor(slowdowns)).to(device)
