"""MXFP4, in which Kimi K3's experts are released: 4-bit floats, with a power of two for each 32 of a row."""

import torch
from torch import Tensor

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1, whose highest bit is the sign


def decode_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Returns float32, which holds every value exactly. A byte has two values, the first in its low bits."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte
    blocks = pairs[packed.contiguous().view(torch.uint8).int()].view(*scales.shape, BLOCK)
    return blocks.mul_(scales.contiguous().view(torch.float8_e8m0fnu).float().unsqueeze(-1)).flatten(-2)
