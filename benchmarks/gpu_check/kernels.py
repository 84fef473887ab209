"""The accuracy of the fused depth kernels on a GPU.

One stack of sublayers runs on the fused kernels, on the plain form, and in float64 from the paper's
equation, all from the same rounded inputs. The rehearsal is small, and runs in Triton's interpreter.

Shapes: T tokens, D width, L sublayers.
"""

import time
from collections.abc import Callable
from functools import partial as bind
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_train.kernels import fused, plain
from attnres_train.kernels.segment import Segment

EPS = 1e-6

# The plain form computes in float32 and rounds only what it hands on, so its error is what the dtype costs.
# The kernels also round the softmax weights, and the read that backward recovers from the output. Independent
# errors add in squares, so twice the error leaves room for three more roundings for each of the plain form's.
ALLOWED_RATIO = 2.0
FLOAT32_NOISE = 1e-5  # below this, order of summation and a GPU's approximate exp and rsqrt decide the ratio


class Phases(NamedTuple):
    read_blocks: Callable[..., tuple[list[Tensor], list[Tensor], list[Tensor]]]
    merge_and_norm: Callable[..., tuple[Tensor, Tensor | None]]
    segment: type[Segment]


PLAIN = Phases(plain.read_blocks, plain.merge_and_norm, Segment)
FORMS = {
    "padded": Phases(fused.read_blocks, fused.merge_and_norm, fused.FusedSegment),
    "unpadded": Phases(bind(fused.read_blocks, is_unpadded=True), fused.merge_and_norm, fused.FusedSegment),
}


class Case(NamedTuple):
    dtype: torch.dtype
    tokens: int
    width: int
    sublayers: int
    block_size: int


GPU_CASES = [
    Case(torch.bfloat16, tokens=2001, width=2304, sublayers=14, block_size=6),
    Case(torch.bfloat16, tokens=2001, width=7168, sublayers=6, block_size=3),
    Case(torch.bfloat16, tokens=601, width=1168, sublayers=20, block_size=1),  # 21 sources
    Case(torch.bfloat16, tokens=601, width=1001, sublayers=20, block_size=18),  # 18 reads, unaligned rows
    Case(torch.float32, tokens=2001, width=256, sublayers=20, block_size=3),
]
REHEARSAL_CASES = [
    Case(torch.float32, tokens=5, width=77, sublayers=7, block_size=3),
    Case(torch.float32, tokens=2, width=24, sublayers=17, block_size=1),
]


class Inputs(NamedTuple):
    embedding: Tensor  # [T, D]
    queries: Tensor  # [L + 1, D]; the last row is the output read's
    gains: Tensor  # [L + 1, D]
    weights: Tensor  # [L, D]


def sublayer(normed: Tensor, weight: Tensor) -> Tensor:
    """Cheap, and with few roundings of its own to hide the kernels' behind."""
    return torch.tanh(normed.roll(1, -1) * weight)


def paper_stack(x: Inputs, block_size: int) -> Tensor:
    def norm(rows: Tensor) -> Tensor:
        return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + EPS)

    def read(index: int) -> Tensor:
        values = torch.stack(sources)
        weights = (norm(values) @ x.queries[index]).softmax(0)
        return norm((weights.unsqueeze(-1) * values).sum(0)) * x.gains[index]

    sources = [x.embedding]
    for index, weight in enumerate(x.weights):
        update = sublayer(read(index), weight)
        sources.append(sources.pop() + update if index % block_size else update)
    return read(-1)


def two_phase_stack(kernels: Phases, x: Inputs, block_size: int) -> Tensor:
    """By segments, as the scheme runs it."""

    def segment(reads: slice) -> Segment:
        queries = x.queries[reads].unbind()
        return kernels.segment(queries, [torch.ones_like(query) for query in queries], x.gains[reads].unbind(), 1.0)

    blocks, count = [x.embedding], len(x.weights)
    for start in range(0, count, block_size):
        vectors = segment(slice(start, min(start + block_size, count)))
        mixes, lses, blocks = kernels.read_blocks(vectors.queries, blocks, EPS)
        update = partial = None
        for i, (mix, lse) in enumerate(zip(mixes, lses, strict=True)):
            normed, partial = vectors.merge_and_norm(i, mix, lse, update, partial, EPS, EPS)
            update = sublayer(normed, x.weights[start + i])
        assert update is not None
        blocks.append(update if partial is None else partial + update)
    vectors = segment(slice(count, None))
    (mix,), (lse,), _ = kernels.read_blocks(vectors.queries, blocks, EPS)
    return vectors.merge_and_norm(0, mix, lse, None, None, EPS, EPS)[0]


def check_case(case: Case, form: Phases, device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return (mean + std * torch.randn(rows, case.width, generator=generator)).to(device, case.dtype)

    reads = case.sublayers + 1
    drawn = Inputs(draw(case.tokens), draw(reads, case.width**-0.5), draw(reads, 0.3, 1), draw(case.sublayers))
    doutput = draw(case.tokens)

    def run(stack: Callable[[Inputs, int], Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = Inputs(*(tensor.detach().to(dtype).requires_grad_() for tensor in drawn))
        output = stack(leaves, case.block_size)
        return [output.detach(), *torch.autograd.grad(output, leaves, doutput.to(dtype))]

    exact = run(paper_stack, torch.float64)
    by_plain = run(bind(two_phase_stack, PLAIN), case.dtype)
    set_compiler(inductor if device.type == "cuda" else None)
    try:
        by_fused, again = (run(bind(two_phase_stack, form), case.dtype) for _ in range(2))
    finally:
        set_compiler(None)
    passed = all(map(torch.equal, by_fused, again))
    print(f"  {'repeatable':12}{'ok' if passed else 'FAILED':>32}", flush=True)
    names = ["output", *(f"d{name}" for name in Inputs._fields)]
    for name, want, *results in zip(names, exact, by_fused, by_plain, strict=True):
        fused_error, plain_error = (((got - want).norm() / want.norm()).item() for got in results)
        ok = fused_error <= max(ALLOWED_RATIO * plain_error, FLOAT32_NOISE)
        print(f"  {name:12}{fused_error:12.2e}{plain_error:12.2e}{'ok' if ok else 'FAILED':>8}", flush=True)
        passed &= ok
    return passed


def check(device: torch.device, name: str = "padded") -> bool:
    """Print each error as it is found, and return whether all are within bounds."""
    on_gpu = device.type == "cuda"
    where = torch.cuda.get_device_name(device) if on_gpu else "REHEARSAL in Triton's interpreter, not a GPU"
    print(f"Depth kernels ({where}): relative L2 error against float64")
    print(f"To pass: at most {ALLOWED_RATIO:g} x the plain form's, or {FLOAT32_NOISE:g}; two runs bit-equal")
    started, passed = time.monotonic(), True
    for case in GPU_CASES if on_gpu else REHEARSAL_CASES:
        print(", ".join(f"{key} {value}" for key, value in case._asdict().items()))
        print(f"  {'':12}{name:>12}{'plain':>12}", flush=True)
        passed &= check_case(case, FORMS[name], device)
    print(f"Depth kernels {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s", flush=True)
    return passed
