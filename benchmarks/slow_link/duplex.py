"""An all-to-all for two gloo ranks that uses both directions of the link at once, as NCCL's does.

gloo's own posts its send before its receive. The later rank's notice that it is ready then waits behind its own data,
so the directions take turns, and a blocking exchange takes up to twice the time of its bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class _Both(NamedTuple):
    transfers: Sequence[dist.Work | None]

    def wait(self) -> None:
        for transfer in filter(None, self.transfers):
            transfer.wait()


def all_to_all_single(
    output: Tensor,
    given: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    *,
    group: dist.ProcessGroup,
    async_op: bool = False,
) -> _Both:
    outputs = output.split(output_split_sizes) if output_split_sizes else output.chunk(2)
    inputs = given.split(input_split_sizes) if input_split_sizes else given.chunk(2)
    own, peer = group.rank(), 1 - group.rank()
    both = _Both(
        [dist.irecv(outputs[peer], group=group, group_src=peer), dist.isend(inputs[peer], group=group, group_dst=peer)]
    )
    outputs[own].copy_(inputs[own])
    if not async_op:
        both.wait()
    return both
