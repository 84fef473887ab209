"""The names under which W&B and TensorBoard show a row. What stands before a slash is a section there."""

from collections.abc import Mapping

_SECTIONS = {
    "train": ("loss", "val_loss", "grad_norm", "lr", "skipped_steps", "z_loss", "mtp_loss", "max_attention_logit"),
    "perf": ("tokens_per_second", "tflops_per_rank", "mfu", "memory_gib", "pipeline_bytes", "pipeline_bytes_uncached"),
    "moe": ("expert_load_min", "expert_load_max", "balance_loss", "router_z_loss"),
    "data": ("tokens",),
}
_GROUPED = {name: f"{section}/{name}" for section, names in _SECTIONS.items() for name in names}
_GROUPED["depth_entropy"] = "depth/mean_entropy"


def panels(metrics: Mapping[str, float], layers: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The row's own names, the same in their sections, and a name for each figure of each layer."""
    grouped = {_GROUPED[name]: value for name, value in metrics.items() if name in _GROUPED}
    grouped |= {f"data/{name}": value for name, value in metrics.items() if name.startswith("val_loss/")}
    for name, by_layer in layers.items():
        section = "depth" if name.endswith("_norm") else "moe"
        grouped |= {f"{section}/{name}/{layer}": value for layer, value in by_layer.items()}
    return grouped | dict(metrics)
