"""Turns one chunk of a `GPTModel` into a chunk with AttnRes, or says why it cannot."""

from functools import partial
from typing import Any, TypeVar

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer

from attnres_train.dropin.stream import READS_OF_A_LAYER, Depth, Kernels
from attnres_train.megatron.checkpoints import check_every_load, sharded_state_dict
from attnres_train.megatron.chunk import ModelChunk

Model = TypeVar("Model", bound=GPTModel)

# The options of `TransformerConfig` that must be off, and why.
UNSUPPORTED = {
    "enable_mhc_connections": "it replaces the residual path too",
    "fp32_residual_connection": "blocks are kept and sent in the model's dtype",
    "overlap_moe_expert_parallel_comm": "that schedule takes the layers apart",
    "cuda_graph_impl": "a graph of a layer takes only its hidden state",
    "enable_cuda_graph": "a graph of a layer takes only its hidden state",
    "external_cuda_graph": "a graph of a layer takes only its hidden state",
    "cpu_offloading": "it follows only the hidden state",
    "fine_grained_activation_offloading": "it frees a sublayer's input, which the read's backward pass needs",
    "distribute_saved_activations": "it cuts up a layer's input, which later layers read",
    "inference_fuse_tp_communication": "it adds the residual inside its kernel",
}


def add_attnres(model: Model, block_size: int, *, eps: float = 1e-5, kernels: Kernels = "auto") -> Model:
    """Converts a model chunk in place, and returns it. Call it before `Float16Module` and DDP wrap the chunk.

    `block_size` counts sublayers, of which a layer has two. `eps` is the key norm's.
    """
    _require_supported(model)
    config = model.config
    depth = Depth(config.hidden_size, READS_OF_A_LAYER * config.num_layers, block_size, eps, kernels=kernels)
    decoder = model.decoder
    # DDP expects parameters in the order of their use, so the queries go ahead of the layers.
    decoder._modules = {"attnres": ModelChunk(model, depth), **decoder._modules}
    decoder.sharded_state_dict = partial(sharded_state_dict, decoder.sharded_state_dict, decoder.attnres)
    check_every_load()
    return model


def _require_supported(model: Any) -> None:
    if not isinstance(model, GPTModel):
        raise ValueError(f"add_attnres takes a GPTModel before anything wraps it, not a {type(model).__name__}.")
    decoder = model.decoder
    if hasattr(decoder, "attnres"):
        raise ValueError("The model has AttnRes already.")
    for option, reason in UNSUPPORTED.items():
        value = getattr(model.config, option, None)
        if value and value != "none":
            raise ValueError(f"AttnRes does not work with {option}={value}: {reason}. Turn it off.")
    if model.post_process == (decoder.final_layernorm is None):
        raise ValueError(
            "AttnRes needs the final norm, whose input is its last read, on the last stage. Give the block spec one. "
            "With multi-token prediction, put the last decoder layer on the stage of the loss."
        )
    for layer in decoder.layers:
        is_usual = (
            isinstance(layer, TransformerLayer)
            and isinstance(layer.cross_attention, IdentityOp)
            and not any(isinstance(part, IdentityOp) for part in (layer.self_attention, layer.mlp))
        )
        if not is_usual:
            raise ValueError(
                f"Layer {layer.layer_number} is no TransformerLayer of self-attention and an MLP or MoE, which is "
                "what AttnRes wires. Use one of megatron-core's GPT layer specs."
            )
