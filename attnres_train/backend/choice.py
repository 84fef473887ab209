"""Chooses the back end. One that cannot run is an error, and never a reason to take the other."""

import torch

from attnres_parallel.errors import InputError, require
from attnres_parallel.releases import require_release
from attnres_train.backend.plain import Backend
from attnres_train.backend.scaled import ScaledBackend
from attnres_train.config.fast_paths import FastPaths
from attnres_train.config.schema import Config
from attnres_train.kernels.attention import require_attention_kernel

TE_RELEASES = ((2, 20), (2, 21))  # those whose source every call has been checked against
_MOST_GROUPS = 1023  # in one of torch's grouped products on a GPU
_WAY_OUT = "or set model.backend=torch."


def make_backend(config: Config, fast_paths: FastPaths) -> Backend:
    if config.model.backend == "torch":
        return ScaledBackend(fast_paths) if config.model.fp8 else Backend(fast_paths)
    from attnres_train.backend.te import TransformerEngine

    return TransformerEngine(config.model.fp8)


def require_backend(config: Config, device: torch.device) -> None:
    dtype, experts, ep = config.train.dtype_on(device.type), config.model.moe.experts, config.parallel.ep
    require_attention_kernel(config.model, dtype, device)
    if config.model.backend == "torch":
        require(
            (device.type, dtype) != ("cuda", "bfloat16") or experts // ep <= _MOST_GROUPS,
            f"model.moe.experts={experts} with parallel.ep={ep} puts {experts // ep} experts on a GPU, but torch's "
            f"grouped product takes at most {_MOST_GROUPS}. Raise parallel.ep.",
        )
        if config.model.fp8 and device.type == "cuda":
            _require_scaled_products(config, device)
        return
    needs = "model.backend=te needs Transformer Engine " + " or ".join(f"{a}.{b}" for a, b in TE_RELEASES)
    way_out = f"Use the CUDA image or the te extra, {_WAY_OUT}"
    require_release("transformer-engine", TE_RELEASES[0], TE_RELEASES[-1], needs, way_out)
    require(
        device.type == "cuda", f"model.backend=te needs an NVIDIA GPU, but this run is on the CPU. Use one, {_WAY_OUT}"
    )
    try:
        from attnres_train.backend.te import why_no_fp8
    except ImportError as error:
        raise InputError(
            f"model.backend=te, but Transformer Engine does not load ({error}). Reinstall it, {_WAY_OUT}"
        ) from None
    reason = why_no_fp8(config.model.fp8)
    require(not reason, f"model.fp8={config.model.fp8} cannot run on this GPU: {reason} Set model.fp8=null.")


def _require_scaled_products(config: Config, device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    card = f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}"
    require((major, minor) >= (8, 9), f"model.fp8=current needs an Ada or newer GPU, but {card}. Set model.fp8=null.")
    require(
        major == 9 or "moe" not in config.model.kinds,
        f"model.fp8=current with experts needs a Hopper GPU, the only kind with torch's grouped FP8 kernel, but "
        f"{card}. Set model.fp8=null, or model.backend=te.",
    )
    require(
        config.train.dtype_on("cuda") == "bfloat16",
        "model.fp8=current gives bfloat16 results on a GPU, but train.dtype=float32. Set train.dtype=bfloat16, or "
        "model.fp8=null.",
    )


def describe_backend(config: Config, device: torch.device) -> str:
    """For the log."""
    if config.model.backend == "torch":
        if not config.model.fp8:
            return ""
        is_fused = "fused_wgrad" in config.fast_paths_on(device.type)
        products = "outputs and input gradients; fused_wgrad keeps weight gradients out" if is_fused else "all products"
        kernels = "torch's scaled products" if device.type == "cuda" else "emulated on the CPU"
        return f"\nFP8 ({kernels}): {products}"
    fp8 = f", FP8 with {config.model.fp8} scaling" if config.model.fp8 else ""
    return f"\nBack end: Transformer Engine{fp8}. It is unverified on hardware: run tests/test_te.py on this GPU first."
