"""Makes the defaults of transformers' `Trainer` and of PEFT right for the depth weights.

Neither lets a model say how its parameters are trained, so one method of each is wrapped. The wrappers leave every
model without AttnRes as it is.
"""

import re
from copy import copy
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any

import transformers
from torch import nn

from attnres_train.dropin.module import AttnRes
from attnres_train.query_rate import default_query_multiplier

DEPTH_MODULE = "layers.0.depth"
# In place of an adapter's base model, where that is a PreNorm model which was converted after it was loaded.
_CONVERTED_BASE = "{} after add_attnres(block_size={})"
_BLOCK_SIZE = re.compile(r" after add_attnres\(block_size=(\d+)\)$")


def adapt_trainers() -> None:
    create_optimizer = transformers.Trainer.create_optimizer

    @wraps(create_optimizer)
    def create_with_depth_groups(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_default = trainer.optimizer is None
        optimizer = create_optimizer(trainer, *arguments, **keywords)
        if is_default:
            _regroup(optimizer, _depth_modules(trainer.model))
        return optimizer

    transformers.Trainer.create_optimizer = create_with_depth_groups
    if not find_spec("peft"):
        return
    from peft.tuners.tuners_utils import BaseTuner

    inject_adapter = BaseTuner.inject_adapter

    @wraps(inject_adapter)
    def inject_with_depth(tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **keywords: Any) -> Any:
        tuner.peft_config[adapter_name] = _with_depth(tuner.peft_config[adapter_name], model)
        return inject_adapter(tuner, model, adapter_name, *arguments, **keywords)

    BaseTuner.inject_adapter = inject_with_depth


def _depth_modules(model: nn.Module) -> list[AttnRes]:
    return [module for module in model.modules() if isinstance(module, AttnRes)]


def _regroup(optimizer: Any, modules: list[AttnRes]) -> None:
    """Moves the queries and the key gains into groups without weight decay, and caps the queries' rate."""
    for name in ("queries", "key_gains") if modules else ():
        ours = {id(getattr(module, name)) for module in modules}
        for group in list(optimizer.param_groups):
            if moved := [parameter for parameter in group["params"] if id(parameter) in ours]:
                group["params"] = [parameter for parameter in group["params"] if id(parameter) not in ours]
                lr = group["lr"] * default_query_multiplier(group["lr"]) if name == "queries" else group["lr"]
                optimizer.add_param_group(group | {"params": moved, "lr": lr, "weight_decay": 0.0})


def _with_depth(adapter: Any, model: Any) -> Any:
    """A new adapter trains and saves the depth weights. A model that they do not fit refuses such an adapter."""
    block_size = getattr(getattr(model, "config", None), "attnres_block_size", None) if _depth_modules(model) else None
    base = adapter.base_model_name_or_path
    saved = list(getattr(adapter, "modules_to_save", None) or ())
    stated = _BLOCK_SIZE.search(base or "")
    if (DEPTH_MODULE in saved and not block_size) or (stated and int(stated[1]) != block_size):
        raise ValueError(f"This adapter has depth weights, and belongs to {base}. Load it onto that model.")
    is_new = not adapter.inference_mode and base in (None, getattr(model, "name_or_path", None))
    if not (block_size and is_new):
        return adapter
    adapter = copy(adapter)  # the user may give the same one to another model
    if not any(DEPTH_MODULE.endswith(name) or name.endswith(DEPTH_MODULE) for name in saved):
        adapter.modules_to_save = [*saved, DEPTH_MODULE]
    if getattr(model, "attnres_was_added", False):
        adapter.to_dict = partial(_as_saved, adapter, block_size)
    return adapter


def _as_saved(adapter: Any, block_size: int) -> dict[str, Any]:
    """With the plain name, `AutoPeftModel` would load the PreNorm model. In memory, PEFT still needs that name."""
    base = _CONVERTED_BASE.format(adapter.base_model_name_or_path or "its model", block_size)
    return type(adapter).to_dict(adapter) | {"base_model_name_or_path": base}
