"""Chooses the back end. `training/device.py` has checked that it can run."""

from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.backend.plain import Backend
from attnres_train.model.backend.scaled import ScaledBackend
from attnres_train.model.config import ModelConfig


def make_backend(model: ModelConfig, fast_paths: FastPaths) -> Backend:
    if model.backend == "torch":
        return ScaledBackend(fast_paths) if model.fp8 else Backend(fast_paths)
    from attnres_train.model.backend.te import TransformerEngine

    return TransformerEngine(model.fp8)
