"""Softmax attention and its largest logits, against float64. Tensors are [positions, sequences, heads, width]."""

from collections.abc import Callable
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from attnres_train.kernels.attention import attend, repeat_heads
from attnres_train.kernels.documents import Documents
from attnres_train.kernels.max_logit import fused_largest_logits
from attnres_train.model.attention.swa.module import SWA
from attnres_train.model.attention.swa.spec import SWAConfig

TOLERANCE = 2**-6  # bf16 rounds by up to 2^-8, and a kernel rounds a few times on the way
LOGIT_TOLERANCE = 1e-5  # the kernels sum in float32, whatever the inputs are
HEADS = 4
SHAPES = {"GQA": (2, 128, 128), "one key head": (1, 128, 128), "MLA": (HEADS, 192, 128)}  # key heads and widths


def check(device: torch.device) -> bool:
    positions, passed = 300 if device.type == "cuda" else 20, True
    for sequences, separate in [(1, False), (2, False), (2, True)]:
        starts = torch.arange(sequences * positions).view(sequences, -1) % 77 == 13
        documents = Documents.starting_at(starts, device) if separate else None
        print(f"{sequences} sequence(s){', documents apart' if separate else ''}:")
        for name, (key_heads, key_width, value_width) in SHAPES.items():
            shapes = [(HEADS, key_width), (key_heads, key_width), (key_heads, value_width)]
            inputs = [torch.randn(positions, sequences, *shape, device=device).bfloat16() for shape in shapes]
            passed &= compare(name, attend, _masked_softmax, inputs, documents, TOLERANCE)
        inputs = [torch.randn(positions, sequences, n, 64, device=device).bfloat16() for n in (HEADS, 2, 2)]
        layer = SimpleNamespace(config=SimpleNamespace(swa=SWAConfig(positions // 3)))
        windowed = partial(SWA.attend, cast(SWA, layer))
        passed &= compare(
            "SWA", windowed, partial(_masked_softmax, window=positions // 3), inputs, documents, TOLERANCE
        )
    return passed


def check_largest_logits(device: torch.device) -> bool:
    """The fast path `fused_max_logit`, for logits of about 4 and of about 8,000."""
    positions, passed = 300 if device.type == "cuda" else 20, True
    starts = torch.arange(2 * positions).view(2, -1) % 77 == 13
    generator = torch.Generator().manual_seed(0)
    print("Largest logits (fused_max_logit):")
    for dtype, documents in product([torch.bfloat16, torch.float32], [None, Documents.starting_at(starts, device)]):
        errors = []
        for (key_heads, width, _), size in product(SHAPES.values(), [1, 2000]):
            q, k = (torch.randn(positions, 2, heads, width, generator=generator) for heads in (HEADS, key_heads))
            q, k = (size * q).to(device, dtype), k.to(device, dtype)
            expected = _masked_scores(q.double(), k.double(), documents).amax((0, 2, 3))
            errors.append((fused_largest_logits(q, k, documents) / expected - 1).abs())
        error = float(torch.cat(errors).max())
        ok = error <= LOGIT_TOLERANCE
        print(
            f"  {dtype}{', documents apart' if documents else ''}: {error:.1e} {'ok' if ok else 'FAILED'}", flush=True
        )
        passed &= ok
    return passed


def _masked_scores(q: Tensor, k: Tensor, documents: Documents | None, window: int = 2**30) -> Tensor:
    numbers = documents.numbers if documents else q.new_zeros(q.shape[1], len(q))
    visible = (numbers.unsqueeze(1) == numbers.unsqueeze(2)).tril().triu(1 - window).unsqueeze(1)
    scores: Tensor = torch.einsum("ibnd,jbnd->bnij", q, repeat_heads(k, HEADS)) * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible, -torch.inf)


def _masked_softmax(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, window: int = 2**30) -> Tensor:
    weights = _masked_scores(q, k, documents, window).softmax(-1)
    return torch.einsum("bnij,jbnd->ibnd", weights, repeat_heads(v, HEADS))


def compare(
    name: str,
    kernel: Callable[..., Tensor],
    exact: Callable[..., Tensor],
    inputs: list[Tensor],
    documents: Documents | None,
    tolerance: float,
) -> bool:
    """The output, and the gradient of each input."""
    wide = [tensor.double().requires_grad_() for tensor in inputs]
    expected = exact(*wide, documents)
    gradient = torch.randn_like(expected).bfloat16()
    wanted = [expected.detach(), *torch.autograd.grad(expected, wide, gradient.double())]

    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        output = kernel(*leaves, documents)
    found = [output.detach(), *torch.autograd.grad(output, leaves, gradient)]
    used = sorted({event.name for event in trace.events() if "_attention" in event.name and "::_" in event.name})
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True)]
    ok = all(error <= tolerance for error in errors)
    print(
        f"  {name}: {', '.join(f'{error:.1e}' for error in errors)} {'ok' if ok else 'FAILED'}", *used[-1:], flush=True
    )
    return ok
