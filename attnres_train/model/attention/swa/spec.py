"""Describes sliding-window attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.config.typed import Range
from attnres_train.files.settings import Settings
from attnres_train.model.attention.gqa.spec import GQASpec

if TYPE_CHECKING:
    from attnres_train.model.sublayer import Sublayer


@dataclass(frozen=True)
class SWAConfig:
    """The section `model.swa`."""

    window: Annotated[int, Range(2)] = 4096
    """The number of positions that a query sees in sliding-window attention, its own included."""


class SWASpec(GQASpec):
    """It has GQA's parameters, under GQA's names."""

    name = "swa"
    Options = SWAConfig
    options: SWAConfig
    layer_type = "sliding_attention"
    head_dim_keys: ClassVar = [("swa_config.head_dim",)]

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.attention.swa.module import SWA

        return SWA

    def check(self) -> None:
        super().check()
        require(self.model.backend == "torch", "swa does not run on model.backend=te. Set model.backend=torch.")

    def shrunk_options(self, parallel: ParallelConfig) -> SWAConfig:
        return SWAConfig(min(self.options.window, 7))

    def mean_keys(self, positions: int) -> float:
        window = min(self.options.window, positions)
        return window - window**2 / (2 * positions)

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        return super().export_settings(layers) | ({"sliding_window": self.options.window} if layers else {})

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        return super().import_settings(settings) | {"swa.window": settings.number("sliding_window")}


SPEC = SWASpec
