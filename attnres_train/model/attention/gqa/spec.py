"""Describes grouped-query attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from attnres_parallel.roles import Role
from attnres_parallel.runtime.errors import require
from attnres_train.files.settings import Settings
from attnres_train.model.architecture import require_multiple
from attnres_train.model.attention.spec import SoftmaxSpec
from attnres_train.model.draws import constant
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.rope import export_rope, import_rope
from attnres_train.model.shapes import COLUMN, ROW, Exported, Footprint, ParameterSpec, Workload, gain

if TYPE_CHECKING:
    from attnres_train.model.sublayer import Sublayer

_FLAGS = ("qk_norm", "qkv_bias", "out_bias")


class GQASpec(SoftmaxSpec):
    """Groups of query heads share a key head and a value head. Positions are rotary."""

    name = "gqa"
    head_dim_keys: ClassVar = [("gqa_config.head_dim",)]

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.attention.gqa.module import GQA

        return GQA

    def parameters(self) -> dict[str, ParameterSpec]:
        model = self.model
        heads = {"q": model.heads, "k": model.key_heads, "v": model.key_heads}
        rows = {name: count * model.head_dim for name, count in heads.items()}
        qkv_bias = ParameterSpec({f"{name}_bias": (rows[name],) for name in rows}, COLUMN, Role.SMALL, constant(0.0))
        out_bias = ParameterSpec({"out_bias": (model.hidden,)}, None, Role.SMALL, constant(0.0), feeds="residual")
        return {
            "qkv": ParameterSpec({name: (rows[name], model.hidden) for name in rows}, COLUMN, heads=heads),
            **({"qkv_bias": qkv_bias} if model.qkv_bias else {}),
            **{name: gain(name, model.head_dim) for name in ("q_norm", "k_norm") if model.qk_norm},
            "out": ParameterSpec({"out": (model.hidden, model.channels)}, ROW, feeds="residual"),
            **({"out_bias": out_bias} if model.out_bias else {}),
        }

    def keys(self) -> tuple[int, int]:
        return self.model.key_heads, self.model.head_dim

    def check(self) -> None:
        model = self.model
        require_multiple("heads", model.heads, f"model.kv_heads={model.kv_heads}", model.key_heads)
        require_multiple("head_dim", model.head_dim, "2, for rotary positions", 2)

    def check_qk_clip(self, limit: float) -> None:
        require(
            not self.model.qk_norm,
            f"optim.qk_clip={limit} scales weights, which model.qk_norm=true undoes. Choose one of them.",
        )

    def tp_splits(self) -> dict[str, int]:
        return {"kv_heads": self.model.kv_heads} if self.model.kv_heads else {}

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        yield part.linear("qkv")
        yield from self.outline_mixing(part)
        yield part.linear("out")

    def activations(self, load: Workload) -> Footprint:
        model = self.model
        queries = model.channels
        keys = model.key_heads * model.head_dim
        projected = queries + 2 * keys
        is_repeated = load.element_bytes == 4 and queries != keys  # float32 attention needs keys for each head
        if model.qk_norm or load.cp > 1:
            inputs = 3 * queries if is_repeated else projected + queries + keys  # the values keep the whole projection
        else:
            inputs = projected + 2 * queries * is_repeated  # rotated in one piece
        is_reordered = load.micro_batch > 1 or load.cp > 1
        saved = inputs + (1 + is_reordered) * queries + model.qk_norm * (queries + keys)
        saved += (model.lanes(load.tp, load.cp) - 1) * 2 * keys  # every lane holds the whole sequence's
        gathered = load.tp * model.hidden
        return Footprint(saved, projected + queries + 2 * gathered, 3 * queries + gathered)

    def export_names(self) -> dict[str, str | Exported]:
        model = self.model
        return {
            **{f"{name}_proj.weight": name for name in "qkv"},
            **{f"{name}_proj.bias": f"{name}_bias" for name in "qkv" if model.qkv_bias},
            "o_proj.weight": "out",
            **({"o_proj.bias": "out_bias"} if model.out_bias else {}),
            **{f"{name}.weight": name for name in ("q_norm", "k_norm") if model.qk_norm},
        }

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        model = self.model
        section = {"layers": layers, "num_key_value_heads": model.key_heads, "head_dim": model.head_dim}
        flags = {flag: getattr(model, flag) for flag in _FLAGS}
        return {f"{self.name}_config": section | flags, **export_rope(model.rope)} if layers else {}

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        return {
            "kv_heads": settings.number(f"{cls.name}_config.num_key_value_heads"),
            **{flag: settings.flag(f"{cls.name}_config.{flag}", False) for flag in _FLAGS},
            **import_rope(settings),
        }


SPEC = GQASpec
