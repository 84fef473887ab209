"""A quick test of the network between the nodes, ahead of anything slow."""

import logging
import socket
import statistics
import time

import torch
import torch.distributed as dist

from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import RunError
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.transfer import start_sparse_all_to_all
from attnres_parallel.runtime.world import node_ranks

log = logging.getLogger(__name__)

SLOW = 0.5  # of the median speed
_ELEMENTS = {"cuda": 2**24, "cpu": 2**18}


def check_links(groups: Groups) -> None:
    """Each rank sends to its counterpart on the next node. A dead link hangs here, and the watchdog names the rank."""
    control = groups.control
    world = control.group.size()
    stride = control.largest(node_ranks())
    if stride in (0, world):
        return
    speed = ring_speed(groups, stride)
    if links := control.gather_on_first_rank((socket.gethostname(), speed / 1e9)):
        median = statistics.median(speed for _, speed in links)
        log.info(f"Links between nodes: {median:.3g} GB/s a rank, the slowest {min(speed for _, speed in links):.3g}")
        for rank, (host, speed) in enumerate(links):
            if speed < SLOW * median:
                before, after = (links[(rank + side) % world][0] for side in (-stride, stride))
                log.warning(
                    f"warning: rank {rank} on {host} moves only {speed:.3g} GB/s, between {before} and {after}. "
                    "Check these nodes' network, or leave the one out that all such warnings name."
                )


def ring_speed(groups: Groups, stride: int, ring: int = 0, elements: int = 0) -> float:
    """The bytes a second at which this rank receives, while each sends to the one `stride` further on.

    The ranks form rings of `ring` neighbours, by default one of them all.
    """
    control, device = groups.control, groups.device
    world = control.group.size()
    ring = ring or world
    first = control.rank - control.rank % ring
    sender, receiver = (first + (control.rank + side) % ring for side in (-stride, stride))
    sent = torch.full((elements or _ELEMENTS[device.type],), control.rank, dtype=torch.int32, device=device)
    sizes = [[len(sent) * (rank == peer) for rank in range(world)] for peer in (receiver, sender)]
    all_reduce(torch.zeros(1, device=device), groups.world)  # a group's first operation needs all of its ranks
    received = torch.empty_like(sent)
    seconds = min(_timed(received, sent, sizes, groups.world, control) for _ in range(3))  # the first also connects
    with control.error_guard():
        if not bool((received == sender).all()):
            raise RunError(f"Rank {control.rank} on {socket.gethostname()} got other data than rank {sender} sent.")
    return sent.nbytes / seconds


def _timed(
    received: torch.Tensor, sent: torch.Tensor, sizes: list[list[int]], group: dist.ProcessGroup, control: Control
) -> float:
    control.largest(0)  # so that all start together
    started = time.perf_counter()
    arrived = start_sparse_all_to_all(sent, group, *sizes).wait()
    arrived[-1].item()
    seconds = time.perf_counter() - started
    received.copy_(arrived)
    return seconds
