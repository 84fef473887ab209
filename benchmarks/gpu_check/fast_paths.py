"""`fused_experts`, `fused_wgrad` and `chunked_loss` against float64, and `attnres verify` with all three.

Shapes: T tokens, K choices a token, H hidden, F an expert's width, E experts.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, silu

from attnres_parallel.ops.cross_entropy import chunked_cross_entropy_sum
from attnres_parallel.ops.linear import Linear
from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.runtime.world import joined
from attnres_train.model.backend.fused_wgrad import AccumulatingGemm
from attnres_train.model.moe.fused_experts import FusedExperts
from benchmarks.gpu_check.attention import check_largest_logits
from benchmarks.gpu_check.layouts import verify_all

# In bf16 up to four results in a row are rounded, each by 2^-9 on average. In float32 the order of summation decides.
TOLERANCES = {torch.bfloat16: 2**-7, torch.float32: 1e-5}
SUM_TOLERANCE = 1e-5  # of a float32 sum of exact products; one rounding to bf16 would be 200 times that
PATHS = "train.fast_paths=[chunked_loss,fused_experts,fused_wgrad]"
LAYOUTS = [
    f"{PATHS} parallel.pp=2 parallel.vpp=2 train.recompute=selective model.tie_embeddings=true",
    f"{PATHS} parallel.pp=2 parallel.schedule=zbv parallel.tp=2 parallel.ep=2",
]
REHEARSAL = "model.layers=2 model.moe.experts=2 train.seq_len=8 train.micro_batch=1"


class Experts(NamedTuple):
    pairs: Sequence[int]  # of each expert; their sum is T x K
    choices: int
    hidden: int
    width: int


SMALL_CASES = [Experts([0, 37, 1, 0, 130, 0], 2, 72, 40), Experts([0, 0], 1, 16, 8)]
LARGE_CASES = [Experts([0, 37, 1, 0, 2500, 3, 129, 1424, 2], 8, 1168, 528), Experts([1024, 1, 1023], 2, 2304, 1024)]


def check(device: torch.device) -> bool:
    is_gpu, verdicts = device.type == "cuda", []

    def report(name: str, errors: dict[str, float], tolerance: float) -> None:
        verdicts.append(all(error <= tolerance for error in errors.values()))
        figures = ", ".join(f"{part} {error:.1e}" for part, error in errors.items())
        print(f"{name}: {figures}; at most {tolerance:.1e}: {'ok' if verdicts[-1] else 'FAILED'}", flush=True)

    for dtype in (torch.bfloat16, torch.float32) if is_gpu else (torch.float32,):
        for case in SMALL_CASES + LARGE_CASES * is_gpu:
            report(f"fused_experts, {dtype}, {case}", expert_errors(case, dtype, device), TOLERANCES[dtype])
            report(f"fused_wgrad, {dtype}, {case}", wgrad_errors(case, dtype, device), SUM_TOLERANCE)
        report(f"chunked_loss, {dtype}", _loss_errors(dtype, device), TOLERANCES[dtype])
    verdicts.append(check_largest_logits(device))
    return verify_all([f"{layout} {'' if is_gpu else REHEARSAL}" for layout in LAYOUTS], device) and all(verdicts)


def expert_errors(
    case: Experts, dtype: torch.dtype, device: torch.device, recomputes: bool = False
) -> dict[str, float]:
    """Of the output and each gradient. A second run that is not bit-equal to the first counts as an infinite one."""
    draw, (K, H, F), E = _drawing(dtype, device), case[1:], len(case.pairs)
    T, experts = sum(case.pairs) // K, torch.arange(E).repeat_interleave(torch.tensor(case.pairs))
    choices = experts[torch.randperm(T * K, generator=torch.Generator().manual_seed(0))].view(T, K).to(device)
    inputs = {"rows": draw(T, H), "weights": draw(T, K), "addend": draw(T, H)}
    inputs |= {"gate_up": draw(E, 2 * F, H) * H**-0.5, "down": draw(E, H, F) * F**-0.5}

    def fused(*tensors: Tensor) -> Tensor:
        sorted_by = Permutation.by(choices), _ends(case, device)
        output: Tensor = FusedExperts.apply(*tensors, *sorted_by, WgradQueue(), recomputes)
        return output

    def exact(rows: Tensor, weights: Tensor, output: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        for expert in range(E):
            gate, up = (rows @ gate_up[expert].T).chunk(2, dim=1)
            output = output + (weights * (choices == expert)).sum(1, keepdim=True) * (silu(gate) * up @ down[expert].T)
        return output

    doutput = draw(T, H)
    found, again = (_with_gradients(fused, inputs, doutput) for _ in range(2))
    errors = _errors(found, _with_gradients(exact, _widened(inputs), doutput.double()))
    return {name: error if torch.equal(found[name], again[name]) else torch.inf for name, error in errors.items()}


def wgrad_errors(case: Experts, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Of sums that already hold a gradient."""
    draw, pairs = _drawing(dtype, device), list(case.pairs)
    gradient, rows = draw(sum(pairs), case.width), draw(sum(pairs), case.hidden)
    sums = {
        "dense": draw(case.width, case.hidden).float(),
        "grouped": draw(len(pairs), case.width, case.hidden).float(),
    }
    parts = torch.stack(
        [a.double().T @ b.double() for a, b in zip(gradient.split(pairs), rows.split(pairs), strict=True)]
    )
    expected = {"dense": sums["dense"] + parts.sum(0), "grouped": sums["grouped"] + parts}
    AccumulatingGemm().accumulate(sums["dense"], gradient, rows, None)
    AccumulatingGemm().accumulate(sums["grouped"], gradient, rows, _ends(case, device))
    return _errors(sums, expected)


def _loss_errors(dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    draw, (T, H, words) = _drawing(dtype, device), (300, 264, 4096)
    inputs = {"rows": draw(T, H), "head": draw(words, H) * H**-0.5}
    labels, scale = torch.arange(-20, T - 20, device=device).clamp(min=-1) * 13, torch.full((), 1 / T, device=device)

    def chunked(rows: Tensor, head: Tensor) -> Tensor:
        linear = Linear(default=AccumulatingGemm())
        return chunked_cross_entropy_sum(rows, head, labels, scale, linear, dist.new_group([0]), 128).objective

    def exact(rows: Tensor, head: Tensor) -> Tensor:
        return cross_entropy(rows @ head.T, labels, ignore_index=-13, reduction="sum")

    with joined(device, 60):
        return _errors(
            _with_gradients(chunked, inputs, scale), _with_gradients(exact, _widened(inputs), scale.double())
        )


def _drawing(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _ends(case: Experts, device: torch.device) -> Tensor:
    return torch.tensor(list(accumulate(case.pairs)), dtype=torch.int32, device=device)


def _widened(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.double() for name, tensor in tensors.items()}


def _with_gradients(function: Callable[..., Tensor], inputs: dict[str, Tensor], doutput: Tensor) -> dict[str, Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    output = function(*leaves)
    return {"output": output.detach(), **dict(zip(inputs, torch.autograd.grad(output, leaves, doutput), strict=True))}


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {
        name: float((found[name] - exact).norm() / exact.norm().clamp(min=1e-30)) for name, exact in expected.items()
    }
