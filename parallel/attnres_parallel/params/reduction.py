"""Sums one bucket's float32 gradients over its replicas, into the shard that each of them owns.

In a bf16 run they cross between nodes in bf16. A reduce-scatter would round the sum again at each node that it passes.
So each node's sum is rounded once and sent straight to its owner, which adds the nodes' parts in float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.runtime.groups import NodeSplit

# Waits for a reduction. Until then, and afterwards in the other replicas' shards, the gradients are undefined.
Finish = Callable[[], object]


def reduce_in_float32(gradients: Tensor, shard: Tensor, replicas: ProcessGroup) -> Finish:
    """Starts one reduce-scatter, in place."""
    return dist.reduce_scatter_tensor(shard, gradients, group=replicas, async_op=True).wait


def reduce_in_two_bytes(gradients: Tensor, shard: Tensor, replicas: NodeSplit) -> Finish:
    """Starts a float32 reduce-scatter within each node, and behind it a bf16 all-to-all among the nodes.

    The all-to-all's two buffers lie in the bucket's own memory, however long the network takes.
    """
    nodes = replicas.across.size()
    node_sums = gradients[: nodes * len(shard)]
    streams: Any = torch.get_device_module(shard.device)
    side = _side_stream(shard.device)  # so that the backward pass does not wait for the first half
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        if replicas.within.size() > 1:
            # Each rank takes the shards of the ranks that have its place on their nodes.
            by_place = gradients.view(nodes, -1, len(shard)).transpose(0, 1).flatten()
            dist.reduce_scatter_tensor(node_sums, by_place, group=replicas.within)
        sent, received = _rounded_in_place(node_sums)
        crossing = dist.all_to_all_single(received, sent, group=replicas.across, async_op=True)

    def finish() -> None:
        crossing.wait()
        shard.copy_(received.view(nodes, -1).sum(0, dtype=torch.float32))

    return finish


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(priority=-1)


def _rounded_in_place(values: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 `values` as bf16 in the first half of their memory, and the half that this frees."""
    rounded, freed = values.view(torch.bfloat16).chunk(2)
    done = len(values) // 8
    rounded[:done] = values[:done].to(torch.bfloat16)
    while done < len(values):  # each copy writes over values that have been read
        rounded[done : 2 * done] = values[done : 2 * done]
        done *= 2
    return rounded, freed
