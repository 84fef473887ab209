"""Chooses the back end. `training/device.py` has checked that it can run."""

from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.architecture import Architecture
from attnres_train.model.backend.plain import Backend
from attnres_train.model.backend.scaled import ScaledBackend


def make_backend(model: Architecture, fast_paths: FastPaths, overlaps: bool) -> Backend:
    if model.backend == "torch":
        return (ScaledBackend if model.fp8 else Backend)(fast_paths, overlaps)
    from attnres_train.model.backend.te import TransformerEngine

    return TransformerEngine(model.fp8, overlaps)
