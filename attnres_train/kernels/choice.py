"""Which form of the depth read runs on a device. There is no fallback: a missing one is an error."""

import os
from collections.abc import Callable
from functools import partial as bind
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.runtime.errors import require
from attnres_train.kernels import plain
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.kernels.segment import Segment


class DepthKernels(NamedTuple):
    """One form of the two phases."""

    name: str
    read_blocks: Callable[..., tuple[list[Tensor], list[Tensor], list[Tensor]]]
    segment: type[Segment]


def choose_kernels(
    choice: str, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths = frozenset()
) -> DepthKernels:
    if choice == "torch" or (choice == "auto" and device.type != "cuda"):
        return DepthKernels("torch", plain.read_blocks, Segment)
    require(
        find_spec("triton"),
        f"residual.kernels={choice} needs Triton, which is not installed. Install it, or set the slower "
        "residual.kernels=torch.",
    )
    require(
        device.type == "cuda" or (os.environ.get("TRITON_INTERPRET") == "1" and dtype == torch.float32),
        "residual.kernels=triton needs a GPU, or Triton's slow interpreter (TRITON_INTERPRET=1) with "
        "train.dtype=float32. Set residual.kernels=auto.",
    )
    return triton_kernels(fast_paths)


def triton_kernels(fast_paths: FastPaths = frozenset()) -> DepthKernels:
    from attnres_train.kernels import fused

    read_blocks = bind(fused.read_blocks, is_unpadded="unpadded_read" in fast_paths)
    return DepthKernels("triton", read_blocks, fused.FusedSegment)
