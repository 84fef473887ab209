"""Collectives that are under way while other work runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.runtime.graphs import between_graphs
from attnres_parallel.runtime.waits import waiting_for


class Transfer:
    """One collective under way. It holds both buffers until `wait`, and stays outside CUDA graphs as hops do."""

    def __init__(self, collective: Callable[..., Any], output: Tensor, given: Tensor, overlaps: bool) -> None:
        self._output = output
        self._given = given if overlaps else None
        if overlaps:
            between_graphs(partial(self._post, collective), output, given)
        else:
            with waiting_for("an exchange"):
                collective(output, given)

    def wait(self) -> Tensor:
        if self._given is not None:
            between_graphs(self._wait)
        output = self._output
        del self._output, self._given  # a graph's recording keeps this object
        return output

    def _post(self, collective: Callable[..., Any], output: Tensor, given: Tensor) -> None:
        self._work: dist.Work = collective(output, given, async_op=True)

    def _wait(self) -> None:
        with waiting_for("an exchange"):
            self._work.wait()
        del self._work


class _Batch(NamedTuple):
    """Sends and receives that were posted together."""

    works: Sequence[dist.Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def start_sparse_all_to_all(
    values: Tensor, group: ProcessGroup, sent: Sequence[int], received: Sequence[int]
) -> Transfer:
    """Sends `sent[r]` of the flat `values` to rank r. The group must have run a collective before.

    torch's all-to-all also posts empty messages, and NCCL keeps a connection with its buffers for each of those.
    """
    rank = group.rank()

    def post(output: Tensor, given: Tensor, async_op: bool) -> _Batch:
        outgoing, incoming = given.split(sent), output.split(received)
        incoming[rank].copy_(outgoing[rank])
        operations = {}
        for peer in set(range(group.size())) - {rank}:
            if sent[peer]:
                operations[rank, peer] = dist.P2POp(dist.isend, outgoing[peer], group=group, group_peer=peer)
            if received[peer]:
                operations[peer, rank] = dist.P2POp(dist.irecv, incoming[peer], group=group, group_peer=peer)
        # Sorted by sender and receiver, all ranks post in one order.
        return _Batch(dist.batch_isend_irecv([operations[pair] for pair in sorted(operations)]) if operations else ())

    return Transfer(post, values.new_empty(sum(received)), values, overlaps=True)
