"""Cached Block AttnRes on megatron-core's own `GPTModel` and schedules. docs/api.md shows how to use it.

Each name is imported on its first use, so that the launcher can put a checkout of Megatron-LM on the path first.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnres_train.megatron.convert import add_attnres
    from attnres_train.megatron.optimizer import with_query_rate
    from attnres_train.megatron.schedule import get_forward_backward_func

__all__ = ["add_attnres", "get_forward_backward_func", "with_query_rate"]

_HOMES = {"add_attnres": "convert", "get_forward_backward_func": "schedule", "with_query_rate": "optimizer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
