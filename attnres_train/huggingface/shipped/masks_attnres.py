"""Which positions see which: padding, windows and packed samples. Shapes: B sequences, S new positions."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    create_causal_mask,
    create_sliding_window_causal_mask,
)
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from .configuration_attnres import AttnResConfig

# Releases of transformers differ in what they call it.
CACHE = "cache" if "cache" in {field.name for field in fields(MoeCausalLMOutputWithPast)} else "past_key_values"
_MAKERS = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}


def masks_by_layer_type(
    config: AttnResConfig, embedded: Tensor, attention_mask: Any, cache: Any, positions: Tensor | None
) -> dict[str, Any]:
    """`attention_mask` may be None, a padding mask, a mask for each query and key, or what this returns."""
    if isinstance(attention_mask, dict):
        return attention_mask
    masks = {}
    for layer_type in dict.fromkeys(config.layer_types):
        if layer_type in _MAKERS:
            layer = config.layer_types.index(layer_type)  # left to choose, older releases may ask a KDA layer's cache
            given = {"inputs_embeds": embedded, "attention_mask": attention_mask, CACHE: cache}
            masks[layer_type] = _MAKERS[layer_type](config=config, position_ids=positions, layer_idx=layer, **given)
        elif attention_mask is None or attention_mask.ndim == 2:
            masks[layer_type] = None if attention_mask is None else attention_mask[:, -embedded.shape[1] :]
        else:
            raise ValueError("KDA layers cannot follow a 4D attention_mask. Give a 2D one, or restart position_ids.")
    return masks


def packed_starts(config: AttnResConfig, embedded: Tensor, attention_mask: Any, positions: Tensor) -> Tensor | None:
    """Returns [B, S], true where a sample or a stretch of padding begins. None if no row has two samples."""
    is_prepared = attention_mask is not None and getattr(attention_mask, "ndim", None) != 2
    is_engines = config._attn_implementation not in ALL_MASK_ATTENTION_FUNCTIONS  # which knows its sequences itself
    if is_engines or is_prepared or embedded.shape[1] == 1:
        return None
    restarts = (positions.diff(dim=1) <= 0).expand(len(embedded), -1)
    edges = torch.zeros_like(restarts)
    if attention_mask is not None:
        is_token = attention_mask[:, -embedded.shape[1] :].to(restarts.device, torch.bool)
        restarts = restarts & is_token[:, 1:] & is_token[:, :-1]
        edges = is_token[:, 1:] != is_token[:, :-1]
    if not restarts.any():
        return None
    if len(embedded) > 1 and "flash" in config._attn_implementation:
        raise ValueError("Flash attention keeps packed samples apart only in a batch of one row. Join the rows.")
    return torch.cat([restarts.new_ones(len(embedded), 1), restarts | edges], dim=1)


def positions_from(starts: Tensor) -> Tensor:
    """Counts from 0 at each start, which is how transformers' masks and flash attention tell samples apart."""
    places = torch.arange(starts.shape[1], device=starts.device)
    return places - (places * starts).cummax(dim=1).values
