"""A layer's three FP8 products, and the same in float64."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.ops.linear import Linear
from attnres_train.model.backend.scaled import ScaledGemm


class Case(NamedTuple):
    tokens: int | list[int]  # of a dense layer, or of each expert
    inputs: int
    outputs: int


SMALL_CASES = [Case(96, 48, 80), Case([0, 37, 1, 0, 250, 16, 3, 0], 48, 80), Case([0, 1], 48, 80), Case([0, 0], 48, 80)]
# With the small ones, these reach each of the grouped kernel's tile sizes.
LARGE_CASES = [Case(4096, 1168, 1056), Case([0, 37, 2500, 3, 1424, 0], 1168, 1056), Case([2049, 2303], 2304, 2048)]
ROUNDING_TOLERANCE = 0.05  # E4M3 moves each of two operands by about 2.7% (root mean square)


def operands(case: Case, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Rows, weights and the output's gradient. Rows and columns differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(0)

    def draw(size: float, *shape: int) -> Tensor:
        sizes = [2 ** torch.randn(each, generator=generator) for each in ((*shape[:-1], 1), shape[-1:])]
        return (size * sizes[0] * sizes[1] * torch.randn(shape, generator=generator)).to(device, dtype)

    tokens, stack = (case.tokens, ()) if isinstance(case.tokens, int) else (sum(case.tokens), (len(case.tokens),))
    weights = draw(0.02, *stack, case.outputs, case.inputs)
    return [draw(1.0, tokens, case.inputs), weights, draw(1e-7, tokens, case.outputs)]


def products(case: Case, rows: Tensor, weights: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    linear, leaves = Linear(default=ScaledGemm()), [each.detach().requires_grad_() for each in (rows, weights)]
    if isinstance(case.tokens, int):
        output = linear(leaves[0], leaves[1])
    else:
        ends = torch.tensor(list(accumulate(case.tokens)), dtype=torch.int32, device=rows.device)
        output = linear.grouped(leaves[0], leaves[1], ends)
    torch.full_like(weights, torch.nan)  # leaves a freed block that shows if an empty group's result is not written
    drows, dweights = torch.autograd.grad(output, leaves, gradient)
    return {"output": output.detach(), "rows": drows, "weights": dweights}


def reference(case: Case, rows: Tensor, weights: Tensor, gradient: Tensor, *, rounds: bool) -> dict[str, Tensor]:
    """In float64, expert by expert, without padding and without torch's FP8 types."""
    sizes = [case.tokens] if isinstance(case.tokens, int) else case.tokens
    stack = weights.view(-1, case.outputs, case.inputs)

    def along(axis: int, tensor: Tensor) -> Tensor:
        return _on_e4m3_grid(tensor.double(), axis) if rounds and tensor.numel() else tensor.double()

    def each(left: Tensor, rights: Tensor) -> Tensor:
        return torch.cat([part @ right for part, right in zip(left.split(sizes), rights, strict=True)])

    pairs = zip(along(0, gradient).split(sizes), along(0, rows).split(sizes), strict=True)
    return {
        "output": each(along(1, rows), along(2, stack).mT),
        "rows": each(along(1, gradient), along(1, stack)),
        "weights": torch.stack([left.T @ right for left, right in pairs]).view(weights.shape),
    }


def _on_e4m3_grid(tensor: Tensor, axis: int) -> Tensor:
    """Four significant bits, in the 14 binades from the largest magnitude's down. Below those, the last one's steps."""
    exponents, largest = tensor.frexp().exponent, tensor.abs().amax(axis, keepdim=True).frexp().exponent
    steps = torch.exp2(exponents.maximum(largest - 13).double() - 4)
    return (tensor / steps).round() * steps
