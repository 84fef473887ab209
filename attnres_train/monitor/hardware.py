"""A device's peak speed and the memory that this process has used."""

import resource
import sys

import torch

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first entry that is part of the device's name counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops for model, tflops in _PEAK_TFLOPS.items() if model in name), None)


def peak_memory_bytes(device: torch.device) -> int:
    """Allocated tensors on a GPU; the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
