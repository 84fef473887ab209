"""torch's FP8 products against float64, with and without Inductor, and a few steps of training against bf16.

A rehearsal multiplies the same rounded operands in float32, and takes simulated graphs.
"""

import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.ops.linear import Linear
from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_train.model.backend.scaled import ScaledGemm
from benchmarks.gpu_check.launch import attnres, metrics_of


class Case(NamedTuple):
    tokens: int | list[int]  # of a dense layer, or of each expert
    inputs: int
    outputs: int


SMALL_CASES = [Case(96, 48, 80), Case([0, 37, 1, 0, 250, 16, 3, 0], 48, 80), Case([0, 1], 48, 80), Case([0, 0], 48, 80)]
# With the small ones, these reach each of the grouped kernel's tile sizes.
LARGE_CASES = [Case(4096, 1168, 1056), Case([0, 37, 2500, 3, 1424, 0], 1168, 1056), Case([2049, 2303], 2304, 2048)]
# Against the rounded operands: bf16 rounds the result by up to 2^-8, and fast sums are allowed as much again.
KERNEL_TOLERANCE = 2**-7
ROUNDING_TOLERANCE = 0.05  # E4M3 moves each of two operands by about 2.7% (root mean square)

KEYS = (
    "model.head_dim=128 train.dtype=bfloat16 train.global_batch=4 train.micro_batch=2 train.seq_len=512 train.steps=8 "
    "optim.warmup_steps=4 log.every=1 eval.every=3 eval.batches=1 wandb.mode=disabled"
)
REHEARSAL = "model.layers=2 model.moe.experts=4 model.head_dim=16 train.seq_len=16"
RUNS = {
    "bf16": "train.fast_paths=[]",
    "FP8": "model.fp8=current train.fast_paths=[]",
    "FP8 in graphs": "model.fp8=current train.fast_paths=[cuda_graphs] train.recompute=selective",
    "FP8 in graphs, with fused_wgrad": "model.fp8=current train.fast_paths=[cuda_graphs,fused_wgrad]",
}
LOSS_TOLERANCE = 1e-2


def check(device: torch.device) -> bool:
    cases = SMALL_CASES + LARGE_CASES * (device.type == "cuda")
    return all([*(_check_case(case, device) for case in cases), _check_training(device)])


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


def _check_case(case: Case, device: torch.device) -> bool:
    given = operands(case, torch.bfloat16, device)
    found = products(case, *given)
    set_compiler(inductor)
    try:
        compiled = products(case, *given)
    finally:
        set_compiler(None)
    passed = all(torch.equal(compiled[name], found[name]) for name in found)
    lines = [f"compiled and uncompiled are {'' if passed else 'not '}bit-equal"]
    for rounds, tolerance in {True: KERNEL_TOLERANCE, False: ROUNDING_TOLERANCE}.items():
        errors = {
            name: float((found[name] - exact).norm() / exact.norm().clamp(min=1e-30))
            for name, exact in reference(case, *given, rounds=rounds).items()
        }
        passed &= all(error <= tolerance for error in errors.values())
        figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        lines.append(f"against {'rounded' if rounds else 'exact'} operands: {figures}; at most {tolerance:.1e}")
    print(f"{case}: {'ok' if passed else 'FAILED'}", *lines, sep="\n  ", flush=True)
    return passed


def _check_training(device: torch.device) -> bool:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(RUNS) if device.type == "cuda" else 1) as pool:
        folder = Path(name)
        prepared, output = attnres(["prepare", f"{sysconfig.get_path('stdlib')}/[a-c]*.py", "--out", f"{folder}/text"])
        print(output, end="")
        losses = dict(zip(RUNS, pool.map(lambda run: _losses(run, folder, device), RUNS), strict=True))
    expected = losses.pop("bf16")
    if not (prepared and expected and all(losses.values())):
        return False
    verdicts = []
    for run, found in losses.items():
        errors = [abs(own / wanted - 1) for own, wanted in zip(found, expected, strict=True)]
        verdicts.append(all(error <= LOSS_TOLERANCE for error in errors) and any(errors))  # equal losses are not FP8's
        print(
            f"{run}: losses off by {max(errors):.1e}, at most {LOSS_TOLERANCE:g}: {'ok' if verdicts[-1] else 'FAILED'}"
        )
    return all(verdicts)


def _losses(run: str, folder: Path, device: torch.device) -> list[float]:
    """Of training and validation; none if the run fails."""
    is_gpu, run_dir = device.type == "cuda", folder / str(list(RUNS).index(run))
    keys = f"{KEYS} {'' if is_gpu else REHEARSAL} {RUNS[run]} run.device={device.type}"
    words = ["train", *keys.split(), f"data.paths=[{folder}/text]", f"run.dir={run_dir}"]
    trained, output = attnres(words, 1, 300, "attnres_train" if is_gpu else "benchmarks.gpu_check.simulated_graphs")
    if not trained:
        print(f"{run}: FAILED\n{output[-6000:]}", flush=True)
        return []
    return [row[name] for row in metrics_of(run_dir) for name in ("loss", "val_loss") if name in row]
