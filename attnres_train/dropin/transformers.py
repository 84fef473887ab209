"""Adds AttnRes to a model of transformers, and lets transformers load what that model saves.

A converted model is an instance of a subclass, such as `AttnResLlamaForCausalLM`, with a model type of its own. So
nothing can load it as PreNorm by mistake. Saved folders import those classes from this module, by name.
"""

from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import conversion_mapping, initialization

from attnres_train.dropin.module import AttnRes
from attnres_train.dropin.stream import READS_OF_A_LAYER, Depth, FusibleNorm, Stream, is_plain

Model = TypeVar("Model", bound=nn.Module)

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV3")
HEADS = ("Model", "ForCausalLM", "ForSequenceClassification")
LOADER = "modeling_added_attnres"  # the file in a saved folder that names the classes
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
            f"own {', '.join(FAMILIES)}, before any wrapper. For another model, use the AttnRes module in its code."
        )
    if any("forward" in vars(layer) for layer in given.base_model.layers):
        raise ValueError(
            "The model's layers are patched, as a device_map over several devices does. Convert and save it on one "
            "device, and load that folder with the device_map."
        )
    config = copy(given.config)  # other models may share the original
    config.__class__ = _CONVERTED[type(config)]
    config.attnres_block_size = block_size
    _wire(given.base_model, config)
    original = given.config
    for module in model.modules():
        if vars(module).get("config") is original:
            module.config = config
    model.__class__ = _CONVERTED[type(model)]
    return model


def _wire(base: Any, config: Any) -> None:
    like = base.layers[0].input_layernorm.weight
    sizes = config.hidden_size, READS_OF_A_LAYER * len(base.layers), config.attnres_block_size
    depth = AttnRes(*sizes, like_sum=True, device=like.device, dtype=like.dtype)
    for number, layer in enumerate(base.layers):
        layer.__class__ = _CONVERTED.get(type(layer), type(layer))
        layer.attnres_depth = depth._depth
        layer.attnres_read = READS_OF_A_LAYER * number
        layer.attnres_config = config
    base.layers[0].depth = depth  # where wrappers of layers, such as FSDP and accelerate, have it ready in time


class _Layer(nn.Module):
    """A decoder layer. Layers pass on a tuple of tensors, which every kind of checkpointing and sharding can follow.

    It holds the hidden state to show, if one is asked for, then the queries of the later reads, then the sources.
    """

    attnres_depth: Depth
    attnres_read: int
    attnres_config: Any
    norm_class: type[Any]
    depth: AttnRes
    input_layernorm: Any
    post_attention_layernorm: Any
    self_attn: Any
    mlp: Any

    def __call__(self, given: Tensor | tuple[Tensor, ...], **arguments: Any) -> Any:
        return super().__call__(*(given[1:] if self.attnres_read else [given]), **arguments)

    def forward(self, *tensors: Tensor, **arguments: Any) -> Any:
        depth, read = self.attnres_depth, self.attnres_read
        queries, *sources = tensors if read else (self.depth.start(*tensors)._state.queries, *tensors)  # type: ignore[union-attr]
        stream = Stream._at(depth, read, sources, queries[:READS_OF_A_LAYER])
        stream.write(self.self_attn(hidden_states=self._normed(stream, self.input_layernorm), **arguments)[0])
        stream.write(self.mlp(self._normed(stream, self.post_attention_layernorm)))
        read += READS_OF_A_LAYER
        queries = queries[READS_OF_A_LAYER:]
        sources = stream._sources()
        is_last = read == depth.sublayers
        is_shown = is_last or arguments.get("output_hidden_states", self.attnres_config.output_hidden_states)
        shown = Stream._at(depth, read, sources, queries[:1]).read() if is_shown else None
        return shown if is_last else (shown, queries, *sources)

    def _normed(self, stream: Stream, norm: Any) -> Tensor:
        if type(norm) is self.norm_class and is_plain(norm):
            return stream._read(norm, FusibleNorm(norm.weight, norm.variance_epsilon))
        return stream.read(norm)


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
        """With a file through which `from_pretrained(..., trust_remote_code=True)` finds the classes."""
        family = type(self.config).__name__.removesuffix("Config")
        names = {"AutoConfig": f"{family}Config"} | {_auto_name(head): family + head for head in HEADS}
        self.config.auto_map = {auto: f"{LOADER}.{name}" for auto, name in names.items()}
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{LOADER}.py").write_text(f"from {__name__} import {', '.join(names.values())}\n")
        super().save_pretrained(save_directory, *arguments, **keywords)  # type: ignore[misc]


def _auto_name(head: str) -> str:
    return "AutoModel" + head.removeprefix("Model")


def _subclass(original: type, *bases: type, **members: Any) -> Any:
    name = f"AttnRes{original.__name__}"
    # transformers would otherwise copy this very file into the folders that it saves.
    members |= {"__module__": __name__, "register_for_auto_class": classmethod(lambda *_, **__: None)}
    globals()[name] = _CONVERTED[original] = type(name, (*bases, original), members)
    return _CONVERTED[original]


def _register(family: str) -> None:
    original = getattr(transformers, f"{family}Config")
    model_type = f"attnres_{original.model_type}"
    config = _subclass(original, model_type=model_type)
    transformers.AutoConfig.register(model_type, config)
    if renamings := conversion_mapping.get_checkpoint_conversion_mapping(original.model_type):  # of the experts
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, renamings)
    for head in HEADS:
        model = _subclass(getattr(transformers, family + head), _Model, config_class=config)
        getattr(transformers, _auto_name(head)).register(config, model)
    code = getattr(getattr(transformers.models, original.model_type), f"modeling_{original.model_type}")
    layer = _subclass(getattr(code, f"{family}DecoderLayer"), _Layer, norm_class=getattr(code, f"{family}RMSNorm"))
    layer.__name__ = f"{family}DecoderLayer"  # by which FSDP and device maps know what not to split


for _family in FAMILIES:
    _register(_family)
