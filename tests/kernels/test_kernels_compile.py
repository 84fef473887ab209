"""Every kernel variant that the wrappers can launch compiles for an H100 and fits on one. No GPU is needed.

Triton cannot both interpret and compile in one process, so the test runs this file as a script. The script
drives the real wrappers with meta tensors, and turns each launch into a compilation. It prints a line of
facts for each kernel:

    python tests/kernels/test_kernels_compile.py DTYPE WIDTH [unpadded READS | experts EXPERT_WIDTH]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

H100_SHARED_BYTES = 227 * 1024
VARIANTS = {
    "read_forward": 2,  # the first group of sources, and a later one
    "read_backward": 2,  # with and without later readers
    "read_backward_share": 1,
    "merge_forward": 4,  # a partial sum of no, one and two terms; and the last without a norm
    "merge_backward": 4,  # no partial sum, and one with and without a later gradient; and without a norm
}
UNPADDED_VARIANTS = {  # for one number of reads
    "unpadded_forward": 2,
    "unpadded_backward": 1,
    "unpadded_backward_share": 1,
    "unpadded_query_gradient": 1,
}
EXPERT_VARIANTS = {
    "gate_up_forward": 2,  # keeping the gates and ups, or not
    "down_backward": 1,
    "accumulate_weight_gradient": 3,  # gathering either operand, or neither
}


def kernels_that_fit(cache: Path, variants: dict[str, int], *arguments: object) -> list[dict]:
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, __file__, *map(str, arguments)],
        env=environment | {"TRITON_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert Counter(kernel["name"] for kernel in kernels) == variants
    for kernel in kernels:
        assert kernel["shared_bytes"] <= H100_SHARED_BYTES, kernel
    return kernels


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("bfloat16", 7168),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("float32", 1168), ("bfloat16", 1001), ("bfloat16", 2304), ("float32", 7168)]
        ),
    ],
)
def test_few_variants_compile_for_sm90_and_fit(dtype: str, width: int, tmp_path: Path) -> None:
    for kernel in kernels_that_fit(tmp_path, VARIANTS, dtype, width):
        # float32 means IEEE arithmetic: on tensor cores it would be TF32.
        assert kernel["tensor_cores"] == (dtype == "bfloat16" and kernel["name"].startswith("read")), kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "reads"),
    [
        ("bfloat16", 2304, 1),
        *(("bfloat16", width, reads) for width in (1168, 2304, 7168) for reads in (2, 6, 8)),
        ("float32", 1168, 6),
    ],
)
def test_the_unpadded_kernels_stay_in_registers(dtype: str, width: int, reads: int, tmp_path: Path) -> None:
    for kernel in kernels_that_fit(tmp_path, UNPADDED_VARIANTS, dtype, width, "unpadded", reads):
        is_product = kernel["name"] == "unpadded_query_gradient"
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["tensor_cores"] == (dtype == "bfloat16" and is_product), kernel
        # The other loads are a row's end and the statistics, which count most in the narrowest rows of this kernel.
        is_narrowest = width == 1168 and kernel["name"] == "unpadded_backward_share"
        assert kernel["share_of_16_byte_loads"] >= (0.72 if is_narrowest else 0.75), kernel
        # Those of the one sum over warps. More mean that the compiler moves tables through shared memory.
        assert is_product or kernel["barriers"] <= 2, kernel


@pytest.mark.slow
@pytest.mark.parametrize(("width", "expert_width"), [(1168, 528), (2304, 1024), (7168, 2048)])
def test_the_expert_kernels_use_tensor_cores_and_do_not_spill(width: int, expert_width: int, tmp_path: Path) -> None:
    for kernel in kernels_that_fit(tmp_path, EXPERT_VARIANTS, "bfloat16", width, "experts", expert_width):
        assert kernel["tensor_cores"], kernel
        assert kernel["spilled_bytes"] == 0, kernel


def leaf(dtype: torch.dtype, offset: int, *shape: int) -> torch.Tensor:
    flat = torch.empty(offset + torch.Size(shape).numel(), dtype=dtype, device="meta")
    return flat[offset:].view(shape).requires_grad_()


def launch_padded(dtype: torch.dtype, width: int) -> None:
    """Token, source and read counts and alignments all vary, and none of them may add a variant."""
    from attnres_train.kernels import fused

    for tokens, sources, reads, offset in [(1, 1, 1, 0), (4096, 16, 16, 0), (2**20 + 1, 35, 19, 1)]:
        for used_later in [False, True]:
            queries, gain = leaf(dtype, offset, reads, width), leaf(dtype, offset, width)
            rows = [leaf(dtype, offset, tokens, width) for _ in range(sources)]
            mixes, lses, blocks = fused.read_blocks(queries, rows, 1e-6)
            outputs, update, partial = blocks[::2] if used_later else [], None, None
            for mix, lse, query in zip(mixes, lses, queries, strict=True):
                normed, partial = fused.merge_and_norm(mix, lse, query, gain, update, partial, 1e-6)
                outputs.append(normed)
                update = leaf(dtype, offset, tokens, width)
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    (mix,), (lse,), _ = fused.read_blocks(queries[:1], rows, 1e-6)
    unnormed, _ = fused.merge_and_norm(mix, lse, queries[0], None, rows[0], rows[1], 1e-6)
    unnormed.backward(torch.empty_like(unnormed))


def launch_unpadded(dtype: torch.dtype, width: int, reads: int) -> None:
    """Phase 1 alone. Only the number of reads may add variants."""
    from attnres_train.kernels import fused

    for tokens, sources, offset in [(1, 1, 0), (4096, 16, 0), (2**20 + 1, 35, 1)]:
        rows = [leaf(dtype, offset, tokens, width) for _ in range(sources)]
        mixes, _, blocks = fused.read_blocks(leaf(dtype, offset, reads, width), rows, 1e-6, is_unpadded=True)
        outputs = mixes + blocks[1::2]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def launch_experts(dtype: torch.dtype, width: int, expert_width: int) -> None:
    """As `fused_experts` and `fused_wgrad` call them."""
    from attnres_parallel.ops.permutation import Permutation
    from attnres_train.kernels.experts import products

    experts, choices = 256, 8
    for count in (1, 4096):
        with torch.device("meta"):
            rows, weights = torch.empty(count, width, dtype=dtype), torch.empty(count, choices, dtype=dtype)
            up = torch.empty(experts, 2 * expert_width, width, dtype=dtype)
            down = torch.empty(experts, width, expert_width, dtype=dtype)
            permutation = Permutation.by(torch.empty(count, choices, dtype=torch.int64))
            tokens, ends = permutation.tokens, torch.empty(experts, dtype=torch.int32)
        pairs = weights, permutation.order, tokens, ends
        products.gate_up_forward(rows, up, *pairs, False)
        activation, gate_up = products.gate_up_forward(rows, up, *pairs, True)
        dgate_up, _ = products.down_backward(rows, down, *pairs, gate_up)
        products.accumulate_weight_gradient(down.float(), rows, tokens, activation, None, ends)
        products.accumulate_weight_gradient(up.float(), dgate_up, None, rows, tokens, ends)
        products.accumulate_weight_gradient(up.float(), dgate_up, None, rows[tokens], None, ends)


LAUNCHES = {"padded": launch_padded, "unpadded": launch_unpadded, "experts": launch_experts}


class Launching(TorchDispatchMode):
    """For meta tensors, our operators would only allocate their results."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attnres":
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        return operator(*args, **kwargs or {})


def compile_everything(dtype: str, width: str, kind: str = "padded", *sizes: str) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(function: triton.JITFunction, *args: object, **kwargs: object) -> None:
        kernel = run(function, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    with Launching():
        LAUNCHES[kind](getattr(torch, dtype), int(width), *map(int, sizes))
    for kernel in compiled.values():
        print(json.dumps(facts_of(kernel, triton.knobs.nvidia.cuobjdump.path)))


def facts_of(kernel, cuobjdump: str) -> dict:
    """The counts are of the machine code's text, not of a run."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        code = subprocess.run([cuobjdump, "-res-usage", "-sass", file.name], capture_output=True, text=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", code).groups())
    loads = [re.search(r"\.[US]?(8|16|64|128)\b", load) for load in re.findall(r"\bLDG(?:STS)?\.\S+", code)]
    bits = [int(size[1]) if size else 32 for size in loads]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack,
        "tensor_cores": "mma." in kernel.asm["ptx"],
        "share_of_16_byte_loads": round(128 * bits.count(128) / sum(bits), 2),  # by bytes
        "barriers": code.count("BAR.SYNC"),
    }


if __name__ == "__main__":
    compile_everything(*sys.argv[1:])
