"""What a configuration needs of its device. What cannot run is an error, and never a reason for a slower form."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from attnres_parallel.deepspeed.package import load_deepspeed
from attnres_parallel.runtime.errors import InputError, SettingError, require
from attnres_parallel.runtime.fusion import require_compiler
from attnres_parallel.runtime.requirements import require_release
from attnres_parallel.runtime.world import choose_device
from attnres_train.kernels.limits import MOST_GROUPS
from attnres_train.model.moe.decoding import grouped_product_waits
from attnres_train.optim.custom import custom_rule
from attnres_train.residual.scheme import scheme_for
from attnres_train.residual.schemes.block import BlockAttnRes
from attnres_train.schema.config import Config
from attnres_train.training.user_callback import callback_classes

TE_RELEASES = ">=2.20,<2.22"  # those whose source every call has been checked against
_WAY_OUT = "or set model.backend=torch."


def require_backend(config: Config, device: torch.device) -> None:
    dtype = config.train.dtype_on(device.type)
    experts = config.model.moe.experts
    ep = config.parallel.ep
    if device.type == "cuda" and dtype != "float32" and torch.cuda.get_device_capability(device) < (8, 0):
        template = "{dtype}bfloat16 needs an Ampere or newer GPU, not a {card}. Set {dtype}float32, or {device}cpu."
        raise SettingError(
            template, dtype="train.dtype=", device="run.device=", card=torch.cuda.get_device_name(device)
        )
    if config.model.backend == "torch":
        require(
            (device.type, dtype) != ("cuda", "bfloat16") or experts // ep <= MOST_GROUPS,
            f"model.moe.experts={experts} with parallel.ep={ep} puts {experts // ep} experts on a GPU, but torch's "
            f"grouped product takes at most {MOST_GROUPS}. Raise parallel.ep.",
        )
        if config.model.fp8 and device.type == "cuda":
            _require_scaled_products(config, device)
        return
    require_release(
        "model.backend=te", "transformer-engine", TE_RELEASES, f"Use the CUDA image or the te extra, {_WAY_OUT}"
    )
    require(
        device.type == "cuda", f"model.backend=te needs an NVIDIA GPU, but this run is on the CPU. Use one, {_WAY_OUT}"
    )
    try:
        from attnres_train.model.backend.te import why_no_fp8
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
    """Describes the back end, for the log."""
    if config.model.backend == "torch":
        if not config.model.fp8:
            return ""
        is_fused = "fused_wgrad" in config.fast_paths_on(device.type)
        products = "outputs and input gradients; fused_wgrad keeps weight gradients out" if is_fused else "all products"
        kernels = "torch's scaled products" if device.type == "cuda" else "emulated on the CPU"
        return f"\nFP8 ({kernels}): {products}"
    fp8 = f", FP8 with {config.model.fp8} scaling" if config.model.fp8 else ""
    return f"\nBack end: Transformer Engine{fp8}. It is unverified on hardware: run tests/model/test_te.py first."


def require_fast_paths(config: Config, device: torch.device) -> None:
    paths = config.fast_paths_on(device.type)
    dtype = getattr(torch, config.train.dtype_on(device.type))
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


def usable_device(configs: Sequence[Config]) -> torch.device:
    (device, *others) = {choose_device(config.run.device, config.run.share_gpus) for config in configs}
    require(not others, "The runs of a sweep must share their run.device. Start one sweep for each.")
    for config in configs:
        callback_classes(config)
        if config.optim._target_:
            custom_rule(config.optim)
        require_backend(config, device)
        require_fast_paths(config, device)
        if config.parallel.engine == "deepspeed":
            load_deepspeed(device)
        if config.train.compiles_on(device.type):
            require_compiler(device)
            if config.parallel.offload != "none":  # part of the update is then compiled for the host
                require_compiler(torch.device("cpu"))
        describe_device(config, device)  # fails if another kernel is missing
    return device


def describe_device(config: Config, device: torch.device) -> str:
    name = config.train.dtype_on(device.type)
    dtype = getattr(torch, name)
    kernels = "".join(f"{text}; " for spec in config.model.specs if (text := spec.check_device(device, dtype)))
    depth = scheme_for(config.residual, config.model).kernels_on(device, dtype)
    compiled = ", compiled" if config.train.compiles_on(device.type) else ""
    fast_paths = ", ".join(sorted(config.fast_paths_on(device.type))) or "none"
    return (
        f"Device: {device.type}, {name}{compiled}; {kernels}depth kernels: {depth}\n"
        f"Fast paths: {fast_paths}{describe_backend(config, device)}"
    )
