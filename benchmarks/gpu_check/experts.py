"""The experts' grouped products against float64, with groups that are empty or of awkward sizes."""

from itertools import accumulate

import torch

from attnres_parallel.ops.linear import Linear

GROUPS = [[0, 37, 1, 0, 250, 3, 129, 0], [0] * 8]
# A product is rounded once: by up to 2^-8 in bf16. In float32 the order of summation decides.
TOLERANCES = {torch.bfloat16: 2**-8, torch.float32: 1e-5}


def check(device: torch.device) -> bool:
    passed = True
    for sizes in GROUPS:
        for dtype, tolerance in TOLERANCES.items():
            errors = _errors(sizes, dtype, device)
            ok = all(error <= tolerance for error in errors)
            print(f"{dtype}, groups {sizes}: {', '.join(f'{e:.1e}' for e in errors)} {'ok' if ok else 'FAILED'}")
            passed &= ok
    return passed


def _errors(sizes: list[int], dtype: torch.dtype, device: torch.device) -> list[float]:
    """Of the output, the rows' gradient and the weights' gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(sizes), 264), (len(sizes), 400, 264), (sum(sizes), 400)]
    rows, weights, gradient = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    wide = [rows.double().requires_grad_(), weights.double().requires_grad_()]
    exact = torch.cat([part @ weight.T for part, weight in zip(wide[0].split(sizes), wide[1], strict=True)])
    expected = [exact.detach(), *torch.autograd.grad(exact, wide, gradient.double())]

    torch.full_like(weights, torch.nan)  # leaves a freed block that shows if an empty group's result is not written
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)
    output = Linear().grouped(rows.requires_grad_(), weights.requires_grad_(), ends)
    found = [output.detach(), *torch.autograd.grad(output, [rows, weights], gradient)]
    return [float((a - b).norm() / b.norm().clamp(min=1e-30)) for a, b in zip(found, expected, strict=True)]
