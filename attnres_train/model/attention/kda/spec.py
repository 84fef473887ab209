"""Describes Kimi Delta Attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from attnres_parallel.roles import Role
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.config.typed import Range
from attnres_train.files.settings import Settings
from attnres_train.kernels.limits import SAFE_LOG_DECAY
from attnres_train.model.architecture import require_multiple
from attnres_train.model.attention.spec import AttentionSpec
from attnres_train.model.draws import constant, uniform
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.shapes import COLUMN, ROW, Exported, Footprint, ParameterSpec, Shape, Workload, gain

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from attnres_train.model.sublayer import Sublayer


_CHUNK = 64  # positions that the scan takes at a time
_BOUND_KEY = "linear_attn_config.gate_lower_bound"


@dataclass(frozen=True)
class KDAConfig:
    """The section `model.kda`."""

    conv_size: Annotated[int, Range(1, 1024)] = 4
    """The number of positions in KDA's short convolution."""
    full_rank_gate: bool = False
    """Make KDA's output gate with one matrix, and not through a bottleneck of one head's width."""
    decay_lower_bound: Annotated[float, Range(SAFE_LOG_DECAY, 0, open_high=True)] | None = None
    """The [bound on the logarithm](model.md#the-decoder) of KDA's decay in one position; Kimi K3 has -5."""


class KDASpec(AttentionSpec):
    """Linear attention, whose state has a fixed size."""

    name = "kda"
    Options = KDAConfig
    options: KDAConfig
    layer_type = "linear_attention"
    head_dim_keys: ClassVar = [("linear_attn_config.head_dim", "linear_head_dim")]

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.attention.kda.module import KDA

        return KDA

    def parameters(self) -> dict[str, ParameterSpec]:
        model = self.model
        hidden, width, channels = model.hidden, model.head_dim, model.channels
        convolutions: dict[str, Shape] = {f"{name}_conv": (channels, self.options.conv_size) for name in "qkv"}
        # The decay passes through a bottleneck of one head's width. So does the output's gate, unless it has full rank.
        is_full = self.options.full_rank_gate
        gate: dict[str, Shape] = {"gate": (channels, hidden)} if is_full else {"gate_up": (channels, width)}
        narrowed = ["decay_down"] if is_full else ["decay_down", "gate_down"]
        draw_log_rate = constant(0.0) if self.options.decay_lower_bound else _draw_log_rate
        return {
            "qkv": ParameterSpec(
                dict.fromkeys("qkv", (channels, hidden)), COLUMN, heads=dict.fromkeys("qkv", model.heads)
            ),
            "down": ParameterSpec(dict.fromkeys(narrowed, (width, hidden))),
            "decay_up": ParameterSpec({"decay_up": (channels, width)}, COLUMN),
            "beta": ParameterSpec({"beta": (model.heads, hidden)}, allows_fp8=False),
            "convolution": ParameterSpec(convolutions, COLUMN, Role.SMALL),
            "decay_bias": ParameterSpec({"decay_bias": (channels,)}, COLUMN, Role.SMALL, _draw_bias),
            "log_rate": ParameterSpec({"decay_log_rate": (model.heads,)}, COLUMN, Role.SMALL, draw_log_rate),
            "gate": ParameterSpec(gate, COLUMN),
            "out_norm": gain("out_norm", width),
            "out": ParameterSpec({"out": (hidden, channels)}, ROW, feeds="residual"),
        }

    def check_sharding(self, parallel: ParallelConfig) -> None:
        lanes = self.model.lanes(parallel.tp, parallel.cp)
        require_multiple("head_dim", self.model.head_dim, self.lanes_text(parallel), lanes)

    def check_device(self, device: torch.device, dtype: torch.dtype) -> str:
        from attnres_train.kernels.delta_rule import choose_delta_rule

        super().check_device(device, dtype)
        return f"KDA kernels: {choose_delta_rule(device, dtype).name}"

    def mixing_flops(self, positions: int, lanes: int = 1) -> float:
        """The count comes from Kimi Linear's report. Every lane repeats the scores within a chunk."""
        width = self.model.head_dim
        return self.model.heads * (6 * width**2 + (1 + 2 * lanes) * _CHUNK * width + lanes * _CHUNK**2)

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        model = self.model
        lanes = model.lanes(part.load.tp, part.load.cp)
        yield from map(part.linear, ("qkv", "down", "decay_up", "beta"))
        yield part.all_gather(model.heads)
        yield part.ulysses(model.channels + lanes * (3 * model.channels + model.heads))
        yield part.mixing(self.mixing_flops(part.load.positions, lanes))
        yield part.ulysses(model.channels)
        yield from map(part.linear, ("gate", "out"))

    def activations(self, load: Workload) -> Footprint:
        """The count comes from fla-core's source, and a CPU cannot check it."""
        channels = self.model.channels
        # The convolutions' three inputs; q, k, v and the decay; the output, its gate and their product;
        # and two scores for each position of a chunk. Its backward pass works in float32.
        saved = 10 * channels + 2 * _CHUNK * self.model.heads
        saved += (self.model.lanes(load.tp, load.cp) - 1) * 6 * channels  # every lane holds the whole sequence's
        gathered = load.tp * self.model.hidden
        inputs = 2 + (
            self.options.full_rank_gate and load.tp > 1
        )  # that a weight pass holds: each GEMM gathers its own
        return Footprint(saved, 6 * channels + inputs * gathered, 24 * channels + gathered)

    def export_names(self) -> dict[str, str | Exported]:
        convolution = (self.model.channels, 1, self.options.conv_size)
        low_rank = {"g_a_proj.weight": "gate_down", "g_b_proj.weight": "gate_up"}
        return {
            **{f"{name}_proj.weight": name for name in "qkv"},
            "b_proj.weight": "beta",
            "f_a_proj.weight": "decay_down",
            "f_b_proj.weight": "decay_up",
            **({"g_proj.weight": "gate"} if self.options.full_rank_gate else low_rank),
            "o_norm.weight": "out_norm",
            "o_proj.weight": "out",
            **{f"{name}_conv1d.weight": Exported((f"{name}_conv",), view=convolution) for name in "qkv"},
            # The model takes exponentials of these two.
            "dt_bias": Exported(("decay_bias",), needs_float32=True),
            "A_log": Exported(("decay_log_rate",), view=(1, 1, self.model.heads, 1), needs_float32=True),
        }

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        """Code for Kimi Linear reads these even without such a layer."""
        section: dict[str, Any] = {
            "kda_layers": layers,
            "full_attn_layers": [layer for layer in range(1, self.model.layers + 1) if layer not in layers],
            "num_heads": self.model.heads,
            "head_dim": self.model.head_dim,
            "short_conv_kernel_size": self.options.conv_size,
        }
        if layers and self.options.full_rank_gate:
            section["use_full_rank_gate"] = True
        if layers and self.options.decay_lower_bound:
            section["gate_lower_bound"] = self.options.decay_lower_bound
        return {"linear_attn_config": section}

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        heads = settings.number("num_attention_heads")
        settings.require_equal(heads, "num_attention_heads", "linear_attn_config.num_heads", "linear_num_heads")
        bound = settings.values.get(_BOUND_KEY)
        is_safe = bound is None or (type(bound) in (int, float) and SAFE_LOG_DECAY <= bound < 0)
        settings.require_supported(_BOUND_KEY, is_safe, f"null, or a number from {SAFE_LOG_DECAY} to below 0")
        return {
            "kda.conv_size": settings.number("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"),
            "kda.full_rank_gate": settings.flag("linear_attn_config.use_full_rank_gate", False),
            "kda.decay_lower_bound": bound,
        }

    def outside_kimi_linear(self) -> str:
        is_k3s = self.options.full_rank_gate or self.options.decay_lower_bound
        return "its KDA has a full-rank gate or a bounded decay" if is_k3s else ""


def _draw_log_rate(noise: Tensor) -> Tensor:
    return uniform(1, 16)(noise).log()


def _draw_bias(noise: Tensor) -> Tensor:
    """Its softplus is log-uniform between 0.001 and 0.1, as in Mamba."""
    return uniform(math.log(1e-3), math.log(1e-1))(noise).exp().expm1().log()


SPEC = KDASpec
