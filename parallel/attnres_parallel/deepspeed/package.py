"""The one place that imports DeepSpeed. A package that cannot run is an error, never a reason for another engine."""

import logging
import os
from typing import Any

import torch

from attnres_parallel.runtime.errors import InputError
from attnres_parallel.runtime.requirements import require_release

_RELEASES = ">=0.20.3,<0.21"  # `partitions.py` knows where these keep their tensors
_WAY_OUT = "Run pip install '.[deepspeed]' in a checkout, or use parallel.engine=megatron."
# The first is about an optimizer that does nothing, the second about arguments that hold no tensor to follow.
_HARMLESS = ("ZeRO with an untested optimizer", "unknown inputs or outputs type")


def load_deepspeed(device: torch.device) -> Any:
    require_release("parallel.engine=deepspeed", "deepspeed", _RELEASES, _WAY_OUT)
    os.environ["DS_ACCELERATOR"] = device.type  # or it would take a GPU in spite of run.device=cpu
    try:
        import deepspeed
    except Exception as error:  # it raises types of its own
        raise InputError(f"parallel.engine=deepspeed, but DeepSpeed does not load ({error}). {_WAY_OUT}") from None
    if device.type == "cpu":  # reading this table probes the compilers, which a GPU job does not need
        # It would spend over a minute compiling an all-reduce of its own.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.addFilter(_is_news)
    return deepspeed


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _HARMLESS)
