"""Full Attention Residuals: every earlier output is a source of its own."""

from torch import Tensor

from attnres_parallel.pipeline.state import DepthState
from attnres_train.residual.schemes.block import BlockAttnRes


class FullAttnRes(BlockAttnRes):
    """A layer's two reads share phase 1, which halves its traffic: phase 2 merges in the one source between them."""

    @property
    def block_size(self) -> int:
        return 1

    def starts_segment(self, sublayer: int) -> bool:
        return sublayer % 2 == 0 or self.config.window is not None  # a window drops a source at every read

    def _end_segment(self, last: int, blocks: dict[int, Tensor], partial: Tensor | None, output: Tensor) -> DepthState:
        return self._write(last, blocks if partial is None else blocks | {last: partial}, None, output)
