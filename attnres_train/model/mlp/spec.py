"""Describes the dense feed-forward sublayer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from attnres_train.files.settings import Settings
from attnres_train.model.architecture import Architecture
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.shapes import COLUMN, ROW, Exported, Footprint, ParameterSpec, Shape, Workload
from attnres_train.model.spec import SublayerSpec

if TYPE_CHECKING:
    from attnres_train.model.sublayer import Sublayer


class DenseSpec(SublayerSpec):
    """One gated network, whose width tensor parallelism splits."""

    name = "dense"
    export_module = "mlp"

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.mlp.module import MLP

        return MLP

    def parameters(self) -> dict[str, ParameterSpec]:
        gate_up, down = glu_shapes(self.model.hidden, self.model.mlp_hidden)
        return {"gate_up": ParameterSpec(gate_up, COLUMN), "down": ParameterSpec(down, ROW, feeds="residual")}

    def gemm_sides(self) -> dict[str, int]:
        return {"mlp_hidden": self.model.mlp_hidden}

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        yield part.feed_forward("gate_up", "down")

    def activations(self, load: Workload) -> Footprint:
        return glu_activations(self.model, load, self.model.mlp_hidden, load.tp * self.model.hidden)

    def export_names(self) -> dict[str, str | Exported]:
        return {f"{name}_proj.weight": name for name in ("gate", "up", "down")}

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        return {"intermediate_size": self.model.mlp_hidden, "first_k_dense_replace": len(layers)}

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        return {"mlp_hidden": settings.number("intermediate_size")}

    def outside_kimi_linear(self) -> str:
        return ""


def glu_shapes(hidden: int, width: int, prefix: str = "") -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Returns the shapes of the weights of its first GEMM, and of its second."""
    return {f"{prefix}gate": (width, hidden), f"{prefix}up": (width, hidden)}, {f"{prefix}down": (hidden, width)}


def glu_tensors(model: Architecture, load: Workload) -> int:
    """Returns the number of tensors of the inner width that are saved between the two GEMMs."""
    if load.is_compiled:
        return 3  # gate, up and their product
    return 7 if model.situ else 4  # with what each operation of the activation saves


def glu_activations(model: Architecture, load: Workload, width: int, gathered: int) -> Footprint:
    """`gathered` is its input's size for each of this rank's tokens: a split GEMM sees all ranks' tokens."""
    inner = glu_tensors(model, load) * width
    saved = 0 if load.recompute == "selective" else inner
    return Footprint(saved, 3 * width + 2 * gathered, inner - saved + 2 * width + gathered)
