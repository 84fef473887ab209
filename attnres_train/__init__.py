"""Pretraining with Attention Residuals. docs/api.md describes the Python API.

Each name is imported on its first use, so that `AttnRes` loads neither Hydra nor megatron-core, and the command line
checks its input before it loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnres_train.version import __version__ as __version__

if TYPE_CHECKING:
    from attnres_train.commands.api import train
    from attnres_train.dropin.module import AttnRes, parameter_groups
    from attnres_train.dropin.stream import Stream
    from attnres_train.dropin.transformers import add_attnres
    from attnres_train.training.user_callback import Callback

__all__ = ["AttnRes", "Callback", "Stream", "add_attnres", "parameter_groups", "train"]

_HOMES = {
    "AttnRes": "dropin.module",
    "Callback": "training.user_callback",
    "Stream": "dropin.stream",
    "add_attnres": "dropin.transformers",
    "parameter_groups": "dropin.module",
    "train": "commands.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
