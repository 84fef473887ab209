"""What the descriptions of all kinds of attention share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.model.passes import OpTracer, Passes
from attnres_train.model.spec import SublayerSpec

if TYPE_CHECKING:
    import torch


class AttentionSpec(SublayerSpec):
    """A sublayer that mixes positions, with `model.heads` heads."""

    export_module = "self_attn"
    layer_type: ClassVar[str] = "full_attention"  # by which transformers chooses its KV cache
    head_dim_keys: ClassVar[list[tuple[str, ...]]]  # in config.json; each tuple has the spellings of one

    def check_device(self, device: torch.device, dtype: torch.dtype) -> str:
        for key, width in self.head_widths().items() if device.type == "cuda" else ():
            require(width % 8 == 0 and width <= 256, f"{key}={width}: on a GPU it must be a multiple of 8, up to 256.")
        return ""

    def head_widths(self) -> dict[str, int]:
        """Returns the head widths that its kernels get, by the keys that set them."""
        return {"model.head_dim": self.model.head_dim}

    def lanes_text(self, parallel: ParallelConfig) -> str:
        lanes = self.model.lanes(parallel.tp, parallel.cp)
        return f"the {lanes} ranks that share a head under parallel.tp={parallel.tp} x parallel.cp={parallel.cp}"


class SoftmaxSpec(AttentionSpec):
    """Describes a `SoftmaxAttention`."""

    @abstractmethod
    def keys(self) -> tuple[int, int]:
        """The number of key heads, and their width."""

    def mean_keys(self, positions: int) -> float:
        """Returns the average number of keys that one query attends to."""
        return positions / 2

    def check_sharding(self, parallel: ParallelConfig) -> None:
        require(
            self.model.backend == "torch" or self.model.lanes(parallel.tp, parallel.cp) == 1,
            f"model.backend=te cannot divide attention among {self.lanes_text(parallel)}. Lower parallel.cp, or set "
            "model.backend=torch.",
        )

    def mixing_flops(self, positions: int) -> float:
        return 2 * self.model.heads * (self.keys()[1] + self.model.head_dim) * self.mean_keys(positions)

    def outline_mixing(self, part: OpTracer) -> Iterator[Passes]:
        """Yields the steps between the projections of the input and that of the output."""
        model = self.model
        load = part.load
        key_heads, key_width = self.keys()
        lanes = model.lanes(load.tp, load.cp)
        keys = load.tp * math.lcm(key_heads // load.tp, load.cp // lanes) * lanes * (key_width + model.head_dim)
        queries = model.heads * key_width
        yield from map(part.ulysses, [queries + keys] if lanes == 1 else [keys, queries])
        yield part.mixing(self.mixing_flops(load.positions))
        yield part.ulysses(model.channels)
