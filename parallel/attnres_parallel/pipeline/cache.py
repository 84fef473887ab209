"""The blocks that a rank keeps between its stages, and their gradients on the way back."""

from torch import Tensor

from attnres_parallel.pipeline.plan import Stage


class BlockCache:
    """An entry lasts from one stage to the rank's next, which takes it out and may put it back.

    Only references move, so a rank has one copy of a block however many of its stages read it.
    """

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], Tensor] = {}
        self._gradients: dict[tuple[int, int], Tensor] = {}

    def __len__(self) -> int:
        return len(self._blocks) + len(self._gradients)

    def take_blocks(self, stage: Stage, microbatch: int) -> dict[int, Tensor]:
        return {block: self._blocks.pop((microbatch, block)) for block in stage.cached}

    def keep_blocks(self, stage: Stage, microbatch: int, blocks: dict[int, Tensor]) -> None:
        self._blocks.update({(microbatch, block): blocks[block].detach() for block in stage.kept})

    def take_gradients(self, stage: Stage, microbatch: int) -> dict[int, Tensor]:
        """What the rank's later stages have summed for the blocks that this stage left them."""
        return {block: self._gradients.pop((microbatch, block)) for block in stage.kept}

    def keep_gradients(self, stage: Stage, microbatch: int, gradients: dict[int, Tensor]) -> None:
        self._gradients.update({(microbatch, block): gradients[block] for block in stage.cached})
