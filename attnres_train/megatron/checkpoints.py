"""Saves a chunk's AttnRes settings, and holds each checkpoint that is loaded against them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

from attnres_train.megatron.chunk import ModelChunk
from attnres_train.megatron.keys import DEPTH_PREFIX, PLAIN_KEY, StoredSettings, settings_in


def sharded_state_dict(original: Callable[..., Any], chunk: ModelChunk, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for the decoder's method."""
    state = original(*arguments, **keywords)
    for name, tensor in state.items():
        if name.endswith(PLAIN_KEY):
            tensor.key = tensor.key.replace(PLAIN_KEY, _settings_of(chunk).key)
        if DEPTH_PREFIX in name:
            tensor.attnres_chunk = chunk
    return state


@cache
def check_every_load() -> None:
    """A state dict is made before anyone knows its checkpoint, so only the load itself can compare the two."""
    load = dist_checkpointing.load

    @wraps(load)
    def checked_load(sharded_state_dict: Any, checkpoint_dir: Any, *arguments: Any, **keywords: Any) -> Any:
        _match(sharded_state_dict, str(checkpoint_dir))
        return load(sharded_state_dict, checkpoint_dir, *arguments, **keywords)

    dist_checkpointing.load = checked_load


def _match(state: Any, folder: str) -> None:
    """Changes `state` and its chunks so that they take the checkpoint, or says why they cannot."""
    chunks = {value.attnres_chunk for value in nested_values(state) if hasattr(value, "attnres_chunk")}
    if not chunks:
        return
    ours = _settings_of(next(iter(chunks)))
    keys = list(dist_checkpointing.load_tensors_metadata(folder))
    stored = settings_in(keys)
    is_prenorm = not any(DEPTH_PREFIX in key for key in keys)
    if stored and stored._replace(like_sum=ours.like_sum) != ours:
        raise ValueError(
            f"{folder} has AttnRes with block_size={stored.block_size} and eps={stored.eps:g}, but the model has "
            f"block_size={ours.block_size} and eps={ours.eps:g}. Give it the checkpoint's."
        )
    if is_prenorm and "optimizer" in state:
        raise ValueError(
            f"{folder} has no AttnRes, so its optimizer's state lacks the depth weights. Load only its weights: with "
            "--pretrained-checkpoint, which later restarts pass over, or once with --no-load-optim."
        )
    if not stored and not is_prenorm:
        warnings.warn(f"{folder} records no block size, so {ours.block_size} is taken on trust.", stacklevel=3)

    def matched(value: Any) -> Any:
        if is_prenorm and hasattr(value, "attnres_chunk"):
            return LocalNonpersistentObject(value.data)  # it keeps its initial value
        if ours.key in getattr(value, "key", ""):  # of the gain, or of its optimizer's state
            value.key = value.key.replace(ours.key, stored.key if stored else PLAIN_KEY)
        return value

    dict_list_map_inplace(matched, state)
    for chunk in chunks:  # with `like_sum`, zero queries give PreNorm's function
        chunk.depth = replace(chunk.depth, like_sum=stored.like_sum if stored else is_prenorm)


def _settings_of(chunk: ModelChunk) -> StoredSettings:
    return StoredSettings(chunk.depth.block_size, float(chunk.depth.eps), chunk.depth.like_sum)
