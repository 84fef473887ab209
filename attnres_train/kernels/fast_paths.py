"""The faster forms of a step that `train.fast_paths` chooses. Each gives the plain form's results, up to rounding."""

from typing import Literal

# A name stays valid for good, also once its path has become the only one or has been deleted.
FastPath = Literal["chunked_loss", "cuda_graphs", "fused_experts", "fused_max_logit", "fused_wgrad", "unpadded_read"]
FastPaths = frozenset[FastPath]

# A path joins a device's list once it has been measured there, and is right and saves time or memory.
DEFAULT_FAST_PATHS: dict[str, FastPaths] = {
    "cpu": frozenset({"chunked_loss", "fused_wgrad"}),
    "cuda": frozenset(),
}
