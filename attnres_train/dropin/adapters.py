"""Makes PEFT's adapters train the depth weights, and load only onto a model that those weights fit.

PEFT does not let a model say so, so two of its methods are wrapped. The wrappers leave all other adapters as they are.
"""

import re
from copy import copy
from functools import partial, wraps
from typing import Any

from torch import nn

DEPTH_MODULE = "layers.0.depth"
# PEFT skips saved modules that a model lacks, but fails on a task type that it does not know, and prints it.
_GUARD = " (this adapter has Attention Residuals: import attnres_train.add_attnres, and use block_size={})"
_GUARDED = re.compile(r"(\w*)" + re.escape(_GUARD).replace(r"\{\}", r"(\d+)"))


def adapt_peft() -> None:
    from peft.config import PeftConfigMixin
    from peft.tuners.tuners_utils import BaseTuner

    inject_adapter, from_peft_type = BaseTuner.inject_adapter, vars(PeftConfigMixin)["from_peft_type"].__func__

    @wraps(inject_adapter)
    def inject_with_depth(tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **keywords: Any) -> Any:
        tuner.peft_config[adapter_name] = _with_depth(tuner.peft_config[adapter_name], model)
        return inject_adapter(tuner, model, adapter_name, *arguments, **keywords)

    @wraps(from_peft_type)
    def from_stored(cls: type, /, **stored: Any) -> Any:
        task_type, block_size = without_guard(stored.get("task_type"))
        adapter = from_peft_type(cls, **stored | ({"task_type": task_type} if block_size else {}))
        adapter.attnres_was_loaded = True
        return _belonging_to(adapter, block_size) if block_size else adapter

    BaseTuner.inject_adapter = inject_with_depth
    PeftConfigMixin.from_peft_type = classmethod(from_stored)


def without_guard(task_type: str | None) -> tuple[str | None, int | None]:
    """Returns a stored adapter's task type, and the block size of its depth weights if it has any."""
    guarded = _GUARDED.fullmatch(task_type or "")
    return (guarded[1] or None, int(guarded[2])) if guarded else (task_type, None)


def _with_depth(adapter: Any, model: Any) -> Any:
    """A new adapter gets the depth weights. A loaded one keeps what it was saved with."""
    block_size = getattr(getattr(model, "config", None), "attnres_block_size", None)
    needed = getattr(adapter, "attnres_block_size", block_size)
    if needed != block_size:
        raise ValueError(
            f"This adapter has depth weights, so load it onto {adapter.base_model_name_or_path or 'its model'} after "
            f"add_attnres(block_size={needed})."
        )
    if not block_size or adapter.inference_mode or hasattr(adapter, "attnres_was_loaded"):
        return adapter
    adapter = copy(adapter)  # the user may give the same one to another model
    saved = list(getattr(adapter, "modules_to_save", None) or ())
    if not any(DEPTH_MODULE.endswith(name) or name.endswith(DEPTH_MODULE) for name in saved):
        adapter.modules_to_save = [*saved, DEPTH_MODULE]
    return _belonging_to(adapter, block_size)


def _belonging_to(adapter: Any, block_size: int) -> Any:
    adapter.attnres_block_size = block_size
    adapter.save_pretrained = partial(_save_with_guard, adapter)
    return adapter


def _save_with_guard(adapter: Any, *arguments: Any, **keywords: Any) -> None:
    stored = copy(adapter)
    task_type = getattr(adapter.task_type, "value", adapter.task_type)
    stored.task_type = (task_type or "") + _GUARD.format(adapter.attnres_block_size)
    type(adapter).save_pretrained(stored, *arguments, **keywords)
