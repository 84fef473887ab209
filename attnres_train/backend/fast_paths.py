"""What the fast paths need of a device. One that cannot run is an error, and never a reason to take the plain form."""

import os
from importlib.util import find_spec

import torch

from attnres_parallel.errors import require
from attnres_train.config.schema import Config
from attnres_train.residual.scheme import scheme_for
from attnres_train.residual.schemes.block import BlockAttnRes


def require_fast_paths(config: Config, device: torch.device) -> None:
    paths, dtype = config.fast_paths_on(device.type), getattr(torch, config.train.dtype_on(device.type))
    has_experts = "moe" in config.model.kinds
    if "cuda_graphs" in paths:
        require(device.type == "cuda", "train.fast_paths has cuda_graphs, which needs a GPU. Leave it out on a CPU.")
        require(
            not (has_experts and grouped_product_waits(device, dtype)),
            "train.fast_paths has cuda_graphs, but the experts' grouped products would wait for the device: they need "
            "train.dtype=bfloat16 and a Hopper or Blackwell data-centre GPU. Leave it out.",
        )
    scheme = scheme_for(config.residual, config.model)
    if "unpadded_read" in (config.train.fast_paths or ()) and isinstance(scheme, BlockAttnRes):
        kernels = scheme.kernels_on(device, dtype)
        require(
            kernels == "triton",
            f"train.fast_paths has unpadded_read, which is part of the fused depth kernels, but this run's are "
            f"{kernels}. Leave it out.",
        )
    on_triton = paths & ({"fused_experts", "fused_wgrad"} if device.type == "cuda" else {"fused_experts"})
    for path in sorted(on_triton) if has_experts else ():
        require(find_spec("triton"), f"train.fast_paths has {path}, which needs Triton. Install it, or leave that out.")
        require(
            device.type == "cuda" or (os.environ.get("TRITON_INTERPRET") == "1" and dtype == torch.float32),
            f"train.fast_paths has {path}, which needs a GPU, or Triton's slow interpreter (TRITON_INTERPRET=1) with "
            "train.dtype=float32. Leave it out.",
        )


def grouped_product_waits(device: torch.device, dtype: torch.dtype) -> bool:
    """On most GPUs, and in float32 on all, torch reads the groups' sizes back and loops over them on the host."""
    return device.type == "cuda" and not (
        dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
