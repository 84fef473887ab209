"""A quick test of the network between the nodes, ahead of anything slow."""

import logging
import socket
import statistics
import time

import torch
import torch.distributed as dist

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import RunError
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.world import node_ranks

log = logging.getLogger(__name__)

SLOW = 0.5  # of the median speed
_ELEMENTS = {"cuda": 2**24, "cpu": 2**18}


def check_links(groups: Groups) -> None:
    """Each rank sends to its counterpart on the next node. A dead link hangs here, and the watchdog names the rank."""
    control, device = groups.control, groups.device
    world = control.group.size()
    stride = control.largest(node_ranks())
    if stride in (0, world):
        return
    sender = (control.rank - stride) % world
    sent = torch.full((_ELEMENTS[device.type],), control.rank, dtype=torch.int32, device=device)
    received = torch.empty_like(sent)
    sizes = [
        [len(sent) * (rank == peer) for rank in range(world)] for peer in (sender, (control.rank + stride) % world)
    ]
    seconds = min(_timed(received, sent, sizes, groups.world, control) for _ in range(3))  # the first also connects
    with control.together():
        if not bool((received == sender).all()):
            raise RunError(f"Rank {control.rank} on {socket.gethostname()} got other data than rank {sender} sent.")
    if links := control.gather_on_first_rank((socket.gethostname(), sent.nbytes / seconds / 1e9)):
        median = statistics.median(speed for _, speed in links)
        log.info(f"Links between nodes: {median:.3g} GB/s a rank, the slowest {min(speed for _, speed in links):.3g}")
        for rank, (host, speed) in enumerate(links):
            if speed < SLOW * median:
                before, after = (links[(rank + side) % world][0] for side in (-stride, stride))
                log.warning(
                    f"warning: rank {rank} on {host} moves only {speed:.3g} GB/s, between {before} and {after}. "
                    "Check these nodes' network, or leave the one out that all such warnings name."
                )


def _timed(
    received: torch.Tensor, sent: torch.Tensor, sizes: list[list[int]], group: dist.ProcessGroup, control: Control
) -> float:
    control.largest(0)  # so that all start together
    started = time.perf_counter()
    dist.all_to_all_single(received, sent, sizes[0], sizes[1], group=group)
    received[-1].item()
    return time.perf_counter() - started
