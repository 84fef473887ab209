"""The process groups of one rank. They are passed around: nothing falls back to a global group."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from attnres_parallel.runtime import mcore
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.control import Control, own_group
from attnres_parallel.runtime.layout import Layout, expert_levels, replica_levels
from attnres_parallel.runtime.world import backends_for, node_ranks

_ORDER = "tp-cp-ep-dp-pp"  # Megatron's: the first varies fastest, and so stays within a node
_HOP_CTAS = 4  # a receive is posted a pass early, and its kernel holds its SMs until the data has come


class NodeSplit(NamedTuple):
    """The two halves of a group that spans nodes."""

    within: ProcessGroup  # its ranks on this node
    across: ProcessGroup  # and those in this one's place on each node


@dataclass(frozen=True)
class DeviceControl(Control):
    """For decisions in every step. They take the devices' own links, since gloo's ring has two hops for each rank."""

    world: ProcessGroup
    device: torch.device

    def largest(self, number: int) -> int:
        return int(all_reduce(torch.tensor(number, device=self.device), self.world, dist.ReduceOp.MAX))

    def total(self, number: float) -> float:
        return float(all_reduce(torch.tensor(number, dtype=torch.float64, device=self.device), self.world))


@dataclass(frozen=True)
class Groups:
    """One rank's process groups, named as in Megatron-Core after the dimensions that each spans."""

    device: torch.device
    control: Control
    world: ProcessGroup
    pp: ProcessGroup
    hops: Mapping[tuple[int, int], ProcessGroup]  # two ranks each, by the sender's and the receiver's rank in `pp`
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
    by_node: Mapping[ProcessGroup, NodeSplit]  # of each group of replicas that spans nodes
    report_progress: Callable[[], None] = lambda: None  # to the watchdog, during inference

    @property
    def expert_levels(self) -> list[ProcessGroup]:
        """A token's way to its experts. It crosses to a node only once."""
        return [group for group in (self.ep_across, self.ep_within) if group.size() > 1]

    @property
    def device_control(self) -> DeviceControl:
        return DeviceControl(self.control.group, self.world, self.device)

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
    backend = backends_for(device).groups
    alone = own_group([], backend)
    if layout.world == 1:
        solo: dict[str, Any] = {field.name: alone for field in fields(Groups) if field.type is ProcessGroup}
        return Groups(device, Control.among([[rank] for rank in everyone]), hops={}, by_node={}, **solo)

    config = layout.config
    dense = mcore.RankGenerator(tp=config.tp, ep=1, dp=layout.dp, pp=config.pp, cp=config.cp, order=_ORDER)
    expert_dp = layout.stage_ranks // config.ep
    experts = mcore.RankGenerator(tp=1, ep=config.ep, dp=expert_dp, pp=config.pp, cp=1, order=_ORDER)

    def group(members: list[list[int]]) -> ProcessGroup:
        return own_group(members, backend) if len(members[0]) > 1 else alone

    def split(whole: ProcessGroup, members: list[list[int]], nodes: int, within: int) -> NodeSplit:
        local = [ranks[node * within : (node + 1) * within] for ranks in members for node in range(nodes)]
        across = [ranks[place::within] for ranks in members for place in range(within)]
        return NodeSplit(whole if nodes == 1 else group(local), whole if within == 1 else group(across))

    pipelines = dense.get_ranks("pp")
    control = Control.among([list(everyone)])
    # Runs of this many ranks lie within a node, even if the nodes differ in size.
    neighbours = control.from_rank(0, math.gcd(*control.gather_on_first_rank(node_ranks())))
    expert = group(experts.get_ranks("ep"))
    expert_split = split(expert, experts.get_ranks("ep"), *expert_levels(config.ep, neighbours))
    replicas = []
    by_node = {}
    splits: dict[int, NodeSplit] = {}  # groups of one size have the same ranks, and share these
    for members in (dense.get_ranks("tp-cp-dp"), dense.get_ranks("cp-dp"), experts.get_ranks("dp")):
        replicas.append(whole := group(members))
        nodes, within = replica_levels(layout.stage_ranks, whole.size(), neighbours)
        if nodes > 1:
            if whole.size() not in splits:
                splits[whole.size()] = split(whole, members, nodes, within)
            by_node[whole] = splits[whole.size()]
    tp_cp_dp, dp_cp, expert_replicas = replicas
    return Groups(
        device=device,
        world=group([list(everyone)]),
        control=control,
        pp=group(pipelines),
        hops=_hop_groups(pipelines, backend),
        embedding=group([sorted({ranks[0], ranks[layout.placement[-1]]}) for ranks in pipelines]),
        tp_cp_dp=tp_cp_dp,
        tp=group(dense.get_ranks("tp")),
        cp=group(dense.get_ranks("cp")),
        tp_cp=group(dense.get_ranks("tp-cp")),
        dp_cp=dp_cp,
        ep=expert,
        ep_across=expert_split.across,
        ep_within=expert_split.within,
        expert_dp=expert_replicas,
        by_node=by_node,
    )


def _hop_groups(pipelines: list[list[int]], backend: str) -> dict[tuple[int, int], ProcessGroup]:
    """A group for each direction between neighbours in the pipeline's ring, so that every transfer has its own stream.

    From torch 2.15, one `nccl` group has one stream for all its pairs. `nccl-lazy` has more, but names each pair by a
    count that the whole process shares, on which the two ends disagree once the layout has changed.
    """
    size = len(pipelines[0])
    pipeline = next(ranks for ranks in pipelines if dist.get_rank() in ranks)
    place = pipeline.index(dist.get_rank())
    # A rank makes one group at a time, so the pairs of a round have no rank in common.
    rounds = [[(low, low + 1) for low in range(first, size - 1, 2)] for first in (0, 1)]
    if size > 2:
        rounds.append([(0, size - 1)])
    hops = {}
    for pairs in filter(None, rounds):
        members = [[pipeline[low], pipeline[high]] for low, high in pairs]
        upwards = own_group(members, backend, _HOP_CTAS)
        downwards = own_group(members, backend, _HOP_CTAS)
        for low, high in pairs:
            if place in (low, high):
                hops[low, high] = upwards
                hops[high, low] = downwards
    return hops
