"""Makes the defaults of transformers' `Trainer` right for the depth weights.

It does not let a model say how it is trained and resumed, so two of its methods are wrapped. The wrappers leave every
run without AttnRes as it is.
"""

import json
from functools import wraps
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from attnres_train.dropin.adapters import without_guard
from attnres_train.dropin.module import AttnRes
from attnres_train.query_rate import default_query_multiplier


def adapt_trainer() -> None:
    create_optimizer = transformers.Trainer.create_optimizer
    load_optimizer = transformers.Trainer._load_optimizer_and_scheduler  # which every way of resuming calls

    @wraps(create_optimizer)
    def create_with_depth_groups(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_default = trainer.optimizer is None
        optimizer = create_optimizer(trainer, *arguments, **keywords)
        if is_default:
            _regroup(optimizer, _depth_modules(trainer.model))
        return optimizer

    @wraps(load_optimizer)
    def load_if_it_fits(trainer: Any, checkpoint: str | None) -> None:
        if checkpoint:
            _require_its_block_size(Path(checkpoint), trainer.model)
        load_optimizer(trainer, checkpoint)

    transformers.Trainer.create_optimizer = create_with_depth_groups
    transformers.Trainer._load_optimizer_and_scheduler = load_if_it_fits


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


def _require_its_block_size(checkpoint: Path, model: nn.Module) -> None:
    """`Trainer` takes only a checkpoint's tensors, whose shapes are the same for all block sizes."""
    configs = [json.loads(path.read_bytes()) for path in checkpoint.glob("config.json")]
    adapters = [json.loads(path.read_bytes()) for path in checkpoint.glob("**/adapter_config.json")]
    stored = [config.get("attnres_block_size") for config in configs]
    stored += [without_guard(adapter.get("task_type"))[1] for adapter in adapters]
    present = {module._depth.block_size for module in _depth_modules(model)}
    if missing := set(filter(None, stored)) - present:
        raise ValueError(
            f"{checkpoint} was trained after add_attnres(block_size={min(missing)}), but this model has "
            f"{f'block_size={min(present)}' if present else 'no AttnRes'}. Load the model again, and convert it so."
        )
