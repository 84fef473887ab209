"""Describes multi-head latent attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.config.typed import Width
from attnres_train.files.settings import Settings
from attnres_train.model.architecture import require_multiple
from attnres_train.model.attention.spec import SoftmaxSpec
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.rope import export_rope, import_rope
from attnres_train.model.shapes import COLUMN, ROW, Exported, Footprint, ParameterSpec, Shape, Workload, gain

if TYPE_CHECKING:
    from attnres_train.model.sublayer import Sublayer


@dataclass(frozen=True)
class MLAConfig:
    """The section `model.mla`."""

    kv_rank: Width = 512
    """The width of the latent from which MLA makes its keys and values."""
    shared_key_dim: Width = 64
    """The width of the part of MLA's keys that all heads share."""
    rope: bool = False
    """Apply rotary positions to that shared part. Without them MLA has no positions (NoPE)."""
    interleaved: bool = False
    """Turn each of those channels with its neighbour, as DeepSeek does, and not with the one half a width away."""
    q_rank: Width | None = None
    """The width of a latent from which MLA makes its queries; by default it makes them directly."""
    output_gate: bool = False
    """Multiply the heads' outputs by a sigmoid gate, which one matrix makes from the sublayer's input."""


class MLASpec(SoftmaxSpec):
    """Keys and values come from one narrow latent, which is all that the KV cache holds of them."""

    name = "mla"
    Options = MLAConfig
    options: MLAConfig
    head_dim_keys: ClassVar = [("qk_nope_head_dim",), ("v_head_dim",)]

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.attention.mla.module import MLA

        return MLA

    def parameters(self) -> dict[str, ParameterSpec]:
        hidden, heads, channels = self.model.hidden, self.model.heads, self.model.channels
        rank, shared = self.options.kv_rank, self.options.shared_key_dim
        q_rank = self.options.q_rank
        down: dict[str, Shape] = {"kv_down": (rank, hidden), "k_shared": (shared, hidden)}
        queries = {"q": ParameterSpec({"q": (math.prod(self.keys()), q_rank or hidden)}, COLUMN, heads={"q": heads})}
        if q_rank:
            queries = {
                "q_down": ParameterSpec({"q_down": (q_rank, hidden)}),
                "q_norm": gain("q_norm", q_rank),
            } | queries
        up = ("k_up", "v_up")
        return queries | {
            "down": ParameterSpec(down),
            "latent_norm": gain("kv_norm", rank),
            "up": ParameterSpec(dict.fromkeys(up, (channels, rank)), COLUMN, heads=dict.fromkeys(up, heads)),
            **({"gate": ParameterSpec({"gate": (channels, hidden)}, COLUMN)} if self.options.output_gate else {}),
            "out": ParameterSpec({"out": (hidden, channels)}, ROW, feeds="residual"),
        }

    def keys(self) -> tuple[int, int]:
        return self.model.heads, self.model.head_dim + self.options.shared_key_dim

    def check(self) -> None:
        if self.options.rope:
            require_multiple("mla.shared_key_dim", self.options.shared_key_dim, "2, for rotary positions", 2)

    def head_widths(self) -> dict[str, int]:
        return super().head_widths() | {"model.head_dim + model.mla.shared_key_dim": self.keys()[1]}

    def gemm_sides(self) -> dict[str, int]:
        return {
            f"mla.{key}": size
            for key in ("kv_rank", "shared_key_dim", "q_rank")
            if (size := getattr(self.options, key))
        }

    def shrunk_options(self, parallel: ParallelConfig) -> MLAConfig:
        return replace(self.options, kv_rank=28, shared_key_dim=8, q_rank=self.options.q_rank and 36)

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        yield from map(part.linear, ["q_down"] * bool(self.options.q_rank) + ["q", "down", "up"])
        yield part.all_gather(self.options.shared_key_dim)
        yield from self.outline_mixing(part)
        yield from map(part.linear, ["gate"] * self.options.output_gate + ["out"])

    def activations(self, load: Workload) -> Footprint:
        values = self.model.channels
        keys = math.prod(self.keys())
        latent = 2 * (self.options.kv_rank + (self.options.q_rank or 0)) + self.options.shared_key_dim
        # Queries and keys; the projection that the values are a view of; the output, and its reordered copy.
        saved = 2 * keys + 2 * values + (1 + (load.micro_batch > 1)) * values + latent
        saved += (self.model.lanes(load.tp, load.cp) - 1) * 2 * values  # every lane holds the whole sequence's
        gathered = load.tp * self.model.hidden
        deferred = keys + 3 * values + latent + 2 * gathered
        if self.options.output_gate:
            saved += (1 + (load.micro_batch == 1)) * values  # the gate, and the product in place of a reordered copy
            deferred += values + gathered * (load.tp > 1)
        return Footprint(saved, deferred, 2 * keys + 3 * values + gathered)

    def export_names(self) -> dict[str, str | Exported]:
        low_rank = {"q_a_proj.weight": "q_down", "q_a_layernorm.weight": "q_norm", "q_b_proj.weight": "q"}
        return {
            **(low_rank if self.options.q_rank else {"q_proj.weight": "q"}),
            "kv_a_layernorm.weight": "kv_norm",
            **({"g_proj.weight": "gate"} if self.options.output_gate else {}),
            "o_proj.weight": "out",
            "kv_a_proj_with_mqa.weight": Exported(("kv_down", "k_shared")),
            "kv_b_proj.weight": Exported(("k_up", "v_up"), groups=self.model.heads),
        }

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        """Code for Kimi Linear reads these even without such a layer."""
        is_rotary = bool(layers) and self.options.rope
        return {
            "q_lora_rank": self.options.q_rank if layers else None,
            "kv_lora_rank": self.options.kv_rank,
            "qk_nope_head_dim": self.model.head_dim,
            "qk_rope_head_dim": self.options.shared_key_dim,
            "v_head_dim": self.model.head_dim,
            "mla_use_nope": not is_rotary,
            **({"mla_use_output_gate": True} if layers and self.options.output_gate else {}),
            **(export_rope(self.model.rope) | {"rope_interleave": self.options.interleaved} if is_rotary else {}),
        }

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        is_rotary = not settings.flag("mla_use_nope", True)
        is_kimi = settings.values["model_type"] in ("kimi_linear", "kimi_k3")
        settings.require_supported("mla_use_nope", not (is_kimi and is_rotary), "true")
        has_gate = settings.values.get("mla_use_output_gate") is not None and settings.flag(
            "mla_use_output_gate", False
        )
        return {
            "mla.kv_rank": settings.number("kv_lora_rank"),
            "mla.shared_key_dim": settings.number("qk_rope_head_dim"),
            "mla.rope": is_rotary,
            "mla.q_rank": settings.number("q_lora_rank", default=0) or None,
            "mla.output_gate": has_gate,
            **(
                import_rope(settings) | {"mla.interleaved": settings.flag("rope_interleave", False)}
                if is_rotary
                else {}
            ),
        }

    def outside_kimi_linear(self) -> str:
        is_other = self.options.rope or self.options.q_rank or self.options.output_gate
        return "its MLA has rotary positions, low-rank queries or an output gate" if is_other else ""


SPEC = MLASpec
