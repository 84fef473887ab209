"""What a kind of sublayer says about itself. docs/architecture.md shows how to add one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from attnres_parallel.roles import Role
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.files.settings import Settings
from attnres_train.model.architecture import Architecture
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.shapes import Exported, Footprint, ParameterSpec, Shape, Workload

if TYPE_CHECKING:
    import torch


class SublayerSpec(ABC):
    """The one description of a kind of sublayer, which the module, `plan`, `verify` and `export` all ask.

    Checking a configuration imports it, so it imports torch only within methods. Keys are given without `model.`.
    """

    name: str = "custom"
    Options: ClassVar[type | None] = None  # a dataclass, which becomes the section `model.NAME`
    export_module: ClassVar[str]  # its attribute in a Hugging Face layer

    def __init__(self, model: Architecture) -> None:
        self.model = model
        self.options: Any = getattr(model, self.name, None)

    # What it is

    @abstractmethod
    def module_class(self) -> type[torch.nn.Module]:
        """Returns its subclass of `Sublayer`."""

    @abstractmethod
    def parameters(self) -> dict[str, ParameterSpec]:
        """Returns its parameters by their attributes in the module, in the order of their use."""

    def buffers(self) -> dict[str, Shape]:
        """The model's tensors that no gradient trains."""
        return {}

    # What it needs

    def check(self) -> None:  # noqa: B027
        """Raises InputError for sizes that cannot work."""

    def check_sharding(self, parallel: ParallelConfig) -> None:  # noqa: B027
        """Raises InputError for a layout that cannot work, beyond `tp_splits`."""

    def check_device(self, device: torch.device, dtype: torch.dtype) -> str:
        """Raises InputError for a device that cannot run it. Returns what the log should say about its kernels."""
        return ""

    def check_qk_clip(self, limit: float) -> None:  # noqa: B027
        """Raises InputError if it cannot work with `optim.qk_clip`."""

    def tp_splits(self) -> dict[str, int]:
        """Its keys whose values tensor parallelism must divide."""
        return {}

    def gemm_sides(self) -> dict[str, int]:
        """Its keys that its matrices' sizes are multiples of, which FP8 must align."""
        return {}

    def shrunk_options(self, parallel: ParallelConfig) -> Any:
        """Returns options that are small enough for `attnres verify`."""
        return self.options

    # What it costs

    def mixing_flops(self, positions: int) -> float:
        """Returns the FLOPs of one token's forward pass, beyond the GEMMs with its parameters."""
        return 0

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        """The GEMMs and collectives of the module's forward pass, in order. By default a GEMM for each matrix."""
        return (part.linear(name) for name, parameter in self.parameters().items() if parameter.role is Role.MATRIX)

    def activations(self, load: Workload) -> Footprint:
        """Returns one token's elements, on a GPU with the fused kernels.

        By default a guess: twice the outputs of its matrices.
        """
        matrices = (parameter for parameter in self.parameters().values() if parameter.role is Role.MATRIX)
        outputs = sum(shape[0] for matrix in matrices for shape in matrix.shapes.values())
        return Footprint(2 * outputs, 2 * outputs, outputs)

    def hook_bytes(self) -> int:
        """Returns the memory that its `UpdateHook` keeps for it, where that is worth counting."""
        return 0

    # In a Hugging Face folder, for the built-in kinds

    def export_names(self) -> dict[str, str | Exported]:
        """Our tensors, by their names within `export_module`."""
        raise NotImplementedError

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        """Returns its keys of config.json. `layers` count from 1, and are empty in a model without this kind."""
        raise NotImplementedError

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        """Our keys, from those."""
        raise NotImplementedError

    def outside_kimi_linear(self) -> str:
        """Why code for Kimi Linear cannot run it. Empty if it can."""
        return f"it has {self.name.upper()} layers"
