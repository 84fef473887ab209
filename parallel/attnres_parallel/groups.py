"""The process groups of one rank. They are passed around: nothing falls back to a global group."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel import mcore
from attnres_parallel.control import NEVER, Control
from attnres_parallel.layout import Layout, expert_legs
from attnres_parallel.world import node_ranks

_ORDER = "tp-cp-ep-dp-pp"  # Megatron's: the first varies fastest, and so stays within a node


@dataclass(frozen=True)
class Groups:
    device: torch.device
    control: Control
    world: ProcessGroup
    pipeline: ProcessGroup
    pipeline_return: ProcessGroup  # the same ranks, for messages to a lower rank
    ends: ProcessGroup  # the first and last stage, which share tied embeddings
    stage: ProcessGroup  # all ranks that run the same stages: data x context x tensor
    tensor: ProcessGroup
    context: ProcessGroup
    sequence: ProcessGroup  # tensor x context: the ranks that share a sequence
    split_replicas: ProcessGroup  # data x context: the ranks with the same tensor-parallel shard
    expert: ProcessGroup
    expert_replicas: ProcessGroup
    expert_across: ProcessGroup  # of the expert group, the ranks in this one's place on each node
    expert_within: ProcessGroup  # and those on this node

    @property
    def expert_legs(self) -> list[ProcessGroup]:
        """A token's way to its experts. It crosses to a node only once."""
        return [group for group in (self.expert_across, self.expert_within) if group.size() > 1]

    @property
    def rank(self) -> int:
        return self.world.rank()

    @property
    def data_rank(self) -> int:
        return self.stage.rank() // self.sequence.size()


def all_reduce(tensor: Tensor, group: ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """In place. A group of one rank is never used, so that NCCL spends no memory on it."""
    if group.size() > 1:
        dist.all_reduce(tensor, op, group)
    return tensor


def make_groups(layout: Layout, device: torch.device) -> Groups:
    """All ranks call this together. A layout of one rank makes each a job of its own."""
    mcore.allocate_on(device)
    everyone = range(dist.get_world_size())
    alone = _own_group([[rank] for rank in everyone])
    if layout.world == 1:
        solo = {field.name: alone for field in fields(Groups) if field.name not in ("device", "control")}
        return Groups(device=device, control=Control.among([[rank] for rank in everyone]), **solo)

    config = layout.config
    dense = mcore.RankGenerator(tp=config.tp, ep=1, dp=layout.dp, pp=config.pp, cp=config.cp, order=_ORDER)
    expert_dp = layout.stage_ranks // config.ep
    experts = mcore.RankGenerator(tp=1, ep=config.ep, dp=expert_dp, pp=config.pp, cp=1, order=_ORDER)

    def group(members: list[list[int]]) -> ProcessGroup:
        return (_own_group(members) if len(members[0]) > 1 else None) or alone

    pipelines, control = dense.get_ranks("pp"), Control.among([list(everyone)])
    # Runs of this many ranks lie within a node, even if the nodes differ in size.
    nodes, within = expert_legs(config.ep, control.from_rank(0, math.gcd(*control.gather_on_first_rank(node_ranks()))))
    expert_ranks = experts.get_ranks("ep")
    expert = group(expert_ranks)
    across = [ranks[place::within] for ranks in expert_ranks for place in range(within)]
    local = [ranks[node * within : (node + 1) * within] for ranks in expert_ranks for node in range(nodes)]
    return Groups(
        device=device,
        world=_own_group([list(everyone)]),
        control=control,
        pipeline=group(pipelines),
        pipeline_return=group(pipelines),
        ends=group([sorted({ranks[0], ranks[layout.placement[-1]]}) for ranks in pipelines]),
        stage=group(dense.get_ranks("tp-cp-dp")),
        tensor=group(dense.get_ranks("tp")),
        context=group(dense.get_ranks("cp")),
        sequence=group(dense.get_ranks("tp-cp")),
        split_replicas=group(dense.get_ranks("cp-dp")),
        expert=expert,
        expert_across=expert if within == 1 else group(across),
        expert_within=expert if nodes == 1 else group(local),
        expert_replicas=group(experts.get_ranks("dp")),
    )


def _own_group(members: list[list[int]]) -> ProcessGroup:
    own: ProcessGroup = dist.new_subgroups_by_enumeration(members, timeout=NEVER)[0]
    return own
