"""What sets a folder of Kimi K3 apart: a wrapper for its vision tower, and the names that its writers use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import require

TEXT_PREFIX = "language_model."
VISION_PREFIXES = ("vision_tower.", "vision_model.", "multi_modal_projector.", "mm_projector.")
PREDICTOR_PREFIXES = ("mtp.", "model.mtp.")
# What its config.json may leave out, because all code for it has these defaults.
_DEFAULTS = {"hidden_act": "situ", "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.0}
_SPELLINGS = {
    "_res.proj_weight": "_res_proj.weight",
    "_res.norm_weight": "_res_norm.weight",
    ".mlp.e_score_correction_bias": ".mlp.gate.e_score_correction_bias",
}


def text_settings(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Returns the settings of K3's language model as one section. Those of any other model stay as they are."""
    text = content.get("text_config")
    text = text if isinstance(text, dict) else {}
    require(
        content.get("model_type") != "kimi_k31" and not (content.get("dsa_config") or text.get("dsa_config")),
        f"{path} has Kimi K3.1's sparse attention (dsa_config), which attnres-train cannot train. Start from Kimi K3, "
        "whose attention is dense.",
    )
    if content.get("model_type") != "kimi_k3" and "KimiK3" not in str(content.get("architectures")):
        return content
    wrapper = {key: value for key, value in content.items() if key not in ("text_config", "vision_config")}
    inner = {key: value for key, value in text.items() if value is not None}
    return _DEFAULTS | wrapper | inner | {"model_type": "kimi_k3"}


def usual_spelling(name: str) -> str:
    """Takes a tensor's name as `in_family` gives it."""
    for ending, usual in _SPELLINGS.items():
        if name.endswith(ending):
            return name.removesuffix(ending) + usual
    return name
