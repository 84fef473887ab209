"""Differentiable exchanges that end before anything else runs. `exchanges.py` has those that overlap."""

from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel import mcore


def gather_rows(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    """Joins the parts of the sequence that the ranks hold."""
    if group is None or group.size() == 1:
        return rows
    gathered: Tensor = mcore.gather_from_sequence_parallel_region(rows, group=group)
    return gathered


def scatter_row_sums(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sums over the ranks, and leaves each its own part of the sequence."""
    if group is None or group.size() == 1:
        return rows
    scattered: Tensor = mcore.reduce_scatter_to_sequence_parallel_region(rows, group=group)
    return scattered


def exchange_rows(
    rows: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all along the first axis: `sent[r]` rows go to rank r, or equally many to each."""
    exchanged: Tensor = mcore.all_to_all(group, rows, received, sent)
    return exchanged
