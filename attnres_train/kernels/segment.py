"""A segment's learned vectors, as the two phases take them. Shapes: D width, S reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_train.kernels import plain


class Segment:
    """Gives phase 1 its `queries` [S, D], and runs phase 2 for each read. Each list holds S vectors [D].

    Only the product of a query, its key norm's gain and the logit scale matters to a read.
    """

    def __init__(
        self, queries: Sequence[Tensor], key_gains: Sequence[Tensor], gains: Sequence[Tensor], scale: float
    ) -> None:
        self.queries = torch.stack(list(queries)) * torch.stack(list(key_gains)) * scale
        self._vectors = list(zip(self.queries.unbind(), gains, strict=True))

    def merge_and_norm(
        self,
        read: int,
        mix: Tensor,
        lse: Tensor,
        update: Tensor | None,
        partial: Tensor | None,
        eps: float,
        norm_eps: float,
    ) -> tuple[Tensor, Tensor | None]:
        """See `plain.merge_and_norm`. `mix` and `lse` are phase 1's, from `queries[read]`."""
        query, gain = self._vectors[read]
        return plain.merge_and_norm(mix, lse, query, gain, update, partial, eps, norm_eps)
