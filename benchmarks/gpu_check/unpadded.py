"""The fast path `unpadded_read`, by the check of the default depth kernels."""

import torch

from benchmarks.gpu_check import kernels


def check(device: torch.device) -> bool:
    return kernels.check(device, "unpadded")
