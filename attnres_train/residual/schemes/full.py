"""Full Attention Residuals: every earlier output is a source of its own."""

from attnres_train.residual.schemes.block import BlockAttnRes


class FullAttnRes(BlockAttnRes):
    @property
    def block_size(self) -> int:
        return 1
