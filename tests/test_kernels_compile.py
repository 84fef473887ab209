"""Every kernel variant that the wrappers can launch compiles for an H100 and fits on one. No GPU is needed.

Triton cannot both interpret and compile in one process, so the test runs this file as a script. The script
drives the real wrappers with meta tensors, and turns each launch into a compilation.
"""

import json
import os
import subprocess
import sys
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
    "merge_forward": 3,  # a partial sum of no, one and two terms
    "merge_backward": 3,  # no partial sum, and one with and without a later gradient
}


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("bfloat16", 7168),
        ("float32", 1168),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("bfloat16", 1001), ("bfloat16", 2304), ("float32", 7168)]
        ),
    ],
)
def test_few_variants_compile_for_sm90_and_fit(dtype: str, width: int, tmp_path: Path) -> None:
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, __file__, dtype, str(width)],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert Counter(kernel["name"] for kernel in kernels) == VARIANTS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= H100_SHARED_BYTES, kernel
        # float32 means IEEE arithmetic: on tensor cores it would be TF32.
        assert kernel["tensor_cores"] == (dtype == "bfloat16" and kernel["name"].startswith("read")), kernel


def launch_everything(dtype: torch.dtype, width: int) -> None:
    """Token, source and read counts and alignments all vary, and none of them may add a variant."""
    from attnres_train.kernels import fused

    def leaf(*shape: int, offset: int = 0) -> torch.Tensor:
        flat = torch.empty(offset + torch.Size(shape).numel(), dtype=dtype, device="meta")
        return flat[offset:].view(shape).requires_grad_()

    for tokens, sources, reads, offset in [(1, 1, 1, 0), (4096, 16, 16, 0), (2**20 + 1, 35, 19, 1)]:
        for used_later in [False, True]:
            queries, gain = leaf(reads, width, offset=offset), leaf(width, offset=offset)
            rows = [leaf(tokens, width, offset=offset) for _ in range(sources)]
            mixes, lses, blocks = fused.read_blocks(queries, rows, 1e-6)
            outputs, update, partial = blocks[::2] if used_later else [], None, None
            for mix, lse, query in zip(mixes, lses, queries, strict=True):
                normed, partial = fused.merge_and_norm(mix, lse, query, gain, update, partial, 1e-6)
                outputs.append(normed)
                update = leaf(tokens, width, offset=offset)
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


class Launching(TorchDispatchMode):
    """For meta tensors, our operators would only allocate their results."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attnres":
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        return operator(*args, **kwargs or {})


def compile_everything(dtype: torch.dtype, width: int) -> None:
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
        launch_everything(dtype, width)
    for kernel in compiled.values():
        facts = {"shared_bytes": kernel.metadata.shared, "tensor_cores": "mma." in kernel.asm["ptx"]}
        print(json.dumps({"name": kernel.name} | facts))


if __name__ == "__main__":
    compile_everything(getattr(torch, sys.argv[1]), int(sys.argv[2]))
