"""Reads a folder that a model with `add_attnres` has saved as one of its family, with our keys for AttnRes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import require

DEPTH_TENSORS = {"model.layers.0.depth.queries": "proj", "model.layers.0.depth.key_gains": "norm"}
_PREFIX = "attnres_"
_KEY_EPS_OF_RELEASE_0_2 = 1e-5


def as_family(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Any other config.json is returned as it is."""
    if not str(content.get("model_type")).startswith(_PREFIX) or "attnres_block_size" not in content:
        return content
    key_eps = content.get("attnres_key_eps", _KEY_EPS_OF_RELEASE_0_2)
    require(
        key_eps == content.get("rms_norm_eps"),
        f"{path} has an epsilon of {key_eps} in its depth keys' norm, and another in rms_norm_eps, but our model has "
        "one for both. Use it in transformers.",
    )
    return {name: value for name, value in content.items() if name != "auto_map"} | {
        "model_type": content["model_type"].removeprefix(_PREFIX),
        "hidden_act": str(content.get("hidden_act", "silu")).partition(" ")[0],  # a guard follows the name
        "attn_res_block_sublayers": content["attnres_block_size"],
        "attn_res_like_sum": True,
    }


def read_name(read: int, reads: int, kind: str) -> str:
    """Returns the name that an export has for a row of `DEPTH_TENSORS`."""
    sublayer = f"layers.{read // 2}.{'mlp' if read % 2 else 'self_attention'}"
    return f"model.{'output_attn' if read == reads - 1 else sublayer}_res_{kind}.weight"
