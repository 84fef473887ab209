"""Adds AttnRes to a model of transformers, and lets transformers load what that model saves.

In memory, a converted model has its family's class name and model type, since trainers and PEFT look those up. On disk
it has a type of its own, so that nothing loads it as PreNorm. Saved folders import its classes from this module.
"""

from copy import copy
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import initialization

from attnres_train.dropin.adapters import adapt_peft
from attnres_train.dropin.decoder_layer import DecoderLayer, DepthPass, has_user_hooks
from attnres_train.dropin.module import AttnRes
from attnres_train.dropin.stream import READS_OF_A_LAYER
from attnres_train.dropin.trainers import adapt_trainer

Model = TypeVar("Model", bound=nn.Module)

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV3")
HEADS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
LOADER = "modeling_added_attnres"  # the file in a saved folder that names the classes
_PREFIX = "AttnRes"
# A family's own class ignores a model type that it does not know, but fails on such an activation, and prints it.
_GUARD = " (this model has Attention Residuals: import attnres_train.add_attnres, and load it with an Auto class)"
_CONVERTED: dict[type, type] = {}  # from each class of transformers to ours


def add_attnres(model: Model, block_size: int) -> Model:
    """Converts a loaded model in place, and returns it. It starts as the same function.

    `block_size` counts sublayers, of which a layer has two. Train the new queries gently: see `parameter_groups`.
    """
    given: Any = model
    if isinstance(model, _Model):
        if given.config.attnres_block_size != block_size:
            raise ValueError(f"The model has AttnRes already, with block_size={given.config.attnres_block_size}.")
        return model
    if type(model) not in _CONVERTED or not isinstance(model, transformers.PreTrainedModel):
        raise ValueError(
            f"add_attnres does not know {type(model).__name__} from {type(model).__module__}. It takes transformers' "
            f"own {', '.join(FAMILIES)}, each as {', '.join(HEADS)}, before any wrapper. For another model, use the "
            "AttnRes module in its code."
        )
    if any("forward" in vars(layer) for layer in given.base_model.layers):
        raise ValueError(
            "The model's layers are patched, as a device_map over several devices does. Convert and save it on one "
            "device, and load that folder with the device_map."
        )
    config = copy(given.config)  # other models may share the original
    config.__class__ = _CONVERTED[type(config)]
    config.attnres_block_size = block_size
    config.attnres_key_eps = config.rms_norm_eps  # as in the trainer's model, which can then take these weights
    config.model_type = given.config.model_type
    _wire(given.base_model, config)
    original = given.config
    for module in model.modules():
        if vars(module).get("config") is original:
            module.config = config
    model.__class__ = _CONVERTED.get(type(model), type(model))
    return model


def _wire(base: Any, config: Any) -> None:
    like = base.layers[0].input_layernorm.weight
    sizes = config.hidden_size, READS_OF_A_LAYER * len(base.layers), config.attnres_block_size
    eps = getattr(config, "attnres_key_eps", 1e-5)  # release 0.2 stored none
    depth = AttnRes(*sizes, eps, like_sum=True, device=like.device, dtype=like.dtype)
    for module in (base, *base.layers):
        module.__class__ = _CONVERTED.get(type(module), type(module))
    for number, layer in enumerate(base.layers):
        layer.attnres_depth = depth._depth
        layer.attnres_read = READS_OF_A_LAYER * number
    base.layers[0].depth = depth  # where wrappers of layers, such as FSDP and accelerate, have it ready in time


class _Config:
    """What a converted configuration adds to its family's class, whose `model_type` only its instances have."""

    hidden_act: str
    model_type: str

    def __post_init__(self, **keywords: Any) -> None:
        super().__post_init__(**keywords)  # type: ignore[misc]
        self.hidden_act = self.hidden_act.removesuffix(_GUARD)
        self.model_type = type(self).model_type.removeprefix("attnres_")

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()  # type: ignore[misc]
        return values | {"model_type": self.model_type, "hidden_act": self.hidden_act + _GUARD}

    def to_diff_dict(self) -> dict[str, Any]:
        """Returns what `config.json` holds."""
        values = super().to_diff_dict() | {"model_type": type(self).model_type}  # type: ignore[misc]
        if names := values.get("architectures"):
            values["architectures"] = [_PREFIX + name.removeprefix(_PREFIX) for name in names]
        return values


class _Model:
    """What a converted model adds to its family's class."""

    config: Any
    base_model: Any

    def post_init(self) -> None:
        if getattr(self.config, "attnres_block_size", None) is None:
            raise ValueError("The config lacks attnres_block_size. Load the original model, and call add_attnres.")
        _wire(self.base_model, self.config)
        super().post_init()  # type: ignore[misc]

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """These functions leave alone what has been loaded."""
        depth = self.base_model.layers[0].depth
        initialization.zeros_(depth.queries)
        initialization.ones_(depth.key_gains)
        super().initialize_weights()  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **keywords: Any) -> None:
        """Adds a file through which `from_pretrained(..., trust_remote_code=True)` finds the classes."""
        family = type(self.config).__name__.removesuffix("Config")
        names = {"AutoConfig": f"{family}Config"} | {_auto_name(head): family + head for head in HEADS}
        self.config.auto_map = {auto: f"{LOADER}.{name}" for auto, name in names.items()}
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{LOADER}.py").write_text(f"from {__name__} import {', '.join(names.values())}\n")
        super().save_pretrained(save_directory, *arguments, **keywords)  # type: ignore[misc]


def _with_depth_pass(forward: Any) -> Any:
    @wraps(forward)
    def run(base: Any, *arguments: Any, **keywords: Any) -> Any:
        depth_pass = DepthPass(is_hooked=any(map(has_user_hooks, base.layers)))
        output = forward(base, *arguments, attnres=depth_pass, **keywords)
        depth_pass.end()
        return output

    return run


def _auto_name(head: str) -> str:
    return "AutoModel" + head.removeprefix("Model")


def _blank(original: type) -> object:
    return object.__new__(_CONVERTED[original])


def _subclass(original: type, base: type, **members: Any) -> Any:
    # transformers would otherwise copy this very file into the folders that it saves.
    members["register_for_auto_class"] = classmethod(lambda *_, **__: None)
    name = _PREFIX + original.__name__
    globals()[name] = _CONVERTED[original] = type(name, (base, original), {"__module__": __name__} | members)
    return _CONVERTED[original]


def _namesake(original: type, base: type, **members: Any) -> Any:
    """Returns a subclass that passes for `original` wherever a class is looked up by its name or its module."""
    members["__reduce_ex__"] = lambda module, _: (_blank, (original,), module.__getstate__())
    subclass = _subclass(original, base, **members)
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(subclass, name, getattr(original, name))
    return subclass


def _register(family: str) -> None:
    original = getattr(transformers, f"{family}Config")
    config = _subclass(original, _Config, model_type=f"attnres_{original.model_type}")
    transformers.AutoConfig.register(config.model_type, config)
    for head in HEADS:
        plain = getattr(transformers, family + head)
        members = {"forward": _with_depth_pass(plain.forward)} if head == "Model" else {}
        getattr(transformers, _auto_name(head)).register(
            config, _namesake(plain, _Model, config_class=config, **members)
        )
    code = getattr(getattr(transformers.models, original.model_type), f"modeling_{original.model_type}")
    _namesake(getattr(code, f"{family}DecoderLayer"), DecoderLayer)


for _family in FAMILIES:
    _register(_family)
adapt_trainer()
if find_spec("peft"):
    adapt_peft()
