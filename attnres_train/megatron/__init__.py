"""Cached Block AttnRes on megatron-core's own `GPTModel` and schedules. docs/api.md shows how to use it."""

from attnres_train.megatron.convert import add_attnres
from attnres_train.megatron.optimizer import with_query_rate
from attnres_train.megatron.schedule import get_forward_backward_func

__all__ = ["add_attnres", "get_forward_backward_func", "with_query_rate"]
