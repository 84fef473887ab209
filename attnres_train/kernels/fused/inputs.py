"""What the kernels ask of their tensors. They see bare pointers, so nothing else would catch a mistake."""

from typing import overload

import torch
import triton
from torch import Tensor

ALIGNMENT = 16  # bytes: one vector load
GPU_DTYPES = (torch.float32, torch.bfloat16)
INTERPRETER_DTYPES = (torch.float32,)  # it multiplies bfloat16 matrices as integers, without a warning


def check_rows(name: str, rows: Tensor) -> None:
    """Raise unless the kernels can run on `rows`, the [tokens, width] tensor that the others must match."""
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} has shape {list(rows.shape)}, but must be [tokens, width]")
    interpreted = triton.knobs.runtime.interpret
    dtypes = INTERPRETER_DTYPES if interpreted else GPU_DTYPES
    if rows.dtype not in dtypes:
        raise ValueError(
            f"{name} is {rows.dtype}, but the Triton depth kernels take {' or '.join(map(str, dtypes))}"
            f"{' in the interpreter' if interpreted else ''}. Use residual.kernels=torch (in Python, kernels='torch')."
        )
    if rows.is_cpu and not interpreted:
        raise ValueError(
            f"{name} is on the CPU, but the Triton depth kernels need a GPU. Use residual.kernels=torch, "
            "or set TRITON_INTERPRET=1 before Python starts."
        )


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} is {list(tensor.shape)} {tensor.dtype} on {tensor.device}, "
            f"but must be {list(shape)} {dtype} on {device}"
        )


@overload
def dense(tensor: Tensor) -> Tensor: ...
@overload
def dense(tensor: None) -> None: ...
def dense(tensor: Tensor | None) -> Tensor | None:
    """`tensor` if it is contiguous and aligned, else a copy that is. Save the original, not the copy.

    Phase 1 promises the compiler aligned pointers, and Triton compiles anew for each pattern of alignments.
    """
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
