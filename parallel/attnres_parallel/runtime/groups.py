"""The process groups of one rank. They are passed around: nothing falls back to a global group."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from attnres_parallel.runtime import mcore
from attnres_parallel.runtime.control import Control, own_group
from attnres_parallel.runtime.layout import Layout, expert_legs
from attnres_parallel.runtime.world import backends_for, node_ranks

_ORDER = "tp-cp-ep-dp-pp"  # Megatron's: the first varies fastest, and so stays within a node


@dataclass(frozen=True)
class Groups:
    """One rank's process groups, named as in Megatron-Core after the dimensions that each spans."""

    device: torch.device
    control: Control
    world: ProcessGroup
    pp: ProcessGroup
    pp_return: ProcessGroup  # the same ranks, for messages to a lower rank
    embedding: ProcessGroup  # the first and last stage, which share tied embeddings
    tp_cp_dp: ProcessGroup  # all ranks that run the same stages: data x context x tensor
    tp: ProcessGroup
    cp: ProcessGroup
    tp_cp: ProcessGroup  # tensor x context: the ranks that share a sequence
    dp_cp: ProcessGroup  # data x context: the ranks with the same tensor-parallel shard
    ep: ProcessGroup
    expert_dp: ProcessGroup
    ep_across: ProcessGroup  # of the expert group, the ranks in this one's place on each node
    ep_within: ProcessGroup  # and those on this node
    report_progress: Callable[[], None] = lambda: None  # to the watchdog, during inference

    @property
    def expert_legs(self) -> list[ProcessGroup]:
        """A token's way to its experts. It crosses to a node only once."""
        return [group for group in (self.ep_across, self.ep_within) if group.size() > 1]

    @property
    def rank(self) -> int:
        return self.world.rank()

    @property
    def data_rank(self) -> int:
        return self.tp_cp_dp.rank() // self.tp_cp.size()


def make_groups(layout: Layout, device: torch.device) -> Groups:
    """All ranks call this together. A layout of one rank makes each a job of its own."""
    mcore.allocate_on(device)
    everyone = range(dist.get_world_size())
    backends = backends_for(device)
    alone = own_group([], backends.collectives)
    if layout.world == 1:
        solo: dict[str, Any] = {field.name: alone for field in fields(Groups) if field.type is ProcessGroup}
        return Groups(device=device, control=Control.among([[rank] for rank in everyone]), **solo)

    config = layout.config
    dense = mcore.RankGenerator(tp=config.tp, ep=1, dp=layout.dp, pp=config.pp, cp=config.cp, order=_ORDER)
    expert_dp = layout.stage_ranks // config.ep
    experts = mcore.RankGenerator(tp=1, ep=config.ep, dp=expert_dp, pp=config.pp, cp=1, order=_ORDER)

    def group(members: list[list[int]], backend: str = backends.collectives) -> ProcessGroup:
        return own_group(members, backend) if len(members[0]) > 1 else alone

    pipelines = dense.get_ranks("pp")
    control = Control.among([list(everyone)])
    # Runs of this many ranks lie within a node, even if the nodes differ in size.
    nodes, within = expert_legs(config.ep, control.from_rank(0, math.gcd(*control.gather_on_first_rank(node_ranks()))))
    expert_ranks = experts.get_ranks("ep")
    expert = group(expert_ranks)
    across = [ranks[place::within] for ranks in expert_ranks for place in range(within)]
    local = [ranks[node * within : (node + 1) * within] for ranks in expert_ranks for node in range(nodes)]
    return Groups(
        device=device,
        world=group([list(everyone)]),
        control=control,
        pp=group(pipelines, backends.p2p),
        pp_return=group(pipelines, backends.p2p),
        embedding=group([sorted({ranks[0], ranks[layout.placement[-1]]}) for ranks in pipelines]),
        tp_cp_dp=group(dense.get_ranks("tp-cp-dp")),
        tp=group(dense.get_ranks("tp")),
        cp=group(dense.get_ranks("cp")),
        tp_cp=group(dense.get_ranks("tp-cp")),
        dp_cp=group(dense.get_ranks("cp-dp")),
        ep=expert,
        ep_across=expert if within == 1 else group(across),
        ep_within=expert if nodes == 1 else group(local),
        expert_dp=group(experts.get_ranks("dp")),
    )
