"""What a new engine does ahead of its first step, so that the step finds its connections and kernels ready."""

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.params.matrices import Run
from attnres_parallel.roles import Role
from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.data.batch import Batch
from attnres_train.optim.config import MUON_BATCH_ELEMENTS
from attnres_train.training.engine import Engine


def warm_up(engine: Engine, batch: Batch) -> None:
    """All ranks call this together. It changes nothing that a step or a checkpoint reads."""
    connect(engine)
    engine.warm_up(batch)


def connect(engine: Engine) -> None:
    """NCCL allocates when a group or a pair is first used. After a step's peak, torch's cache holds that memory."""
    groups = engine.groups
    all_to_all = [groups.tp, groups.cp, groups.ep_across, groups.ep_within]
    reducing = [groups.world, groups.pp, groups.embedding, groups.tp_cp_dp, groups.tp_cp, groups.dp_cp]
    if engine.config.model.moe.experts:
        reducing.append(groups.expert_dp)
    if engine.dtype == torch.bfloat16:
        all_to_all += [split.across for split in groups.by_node.values()]
        reducing += [split.within for split in groups.by_node.values()]
    for group in dict.fromkeys(reducing + all_to_all):
        all_reduce(torch.zeros(1, device=groups.device), group)
    for group in dict.fromkeys(all_to_all):
        if group.size() > 1:
            received, sent = torch.zeros(2, group.size(), device=groups.device)
            dist.all_to_all_single(received, sent, group=group)
    for (sender, _), pair in sorted(groups.hops.items()):
        transfer = dist.send if sender == groups.pp.rank() else dist.recv
        transfer(torch.zeros(1, device=groups.device), dist.get_global_rank(pair, 1 - pair.rank()), pair)
    if engine.config.optim.name != "adamw":
        _connect_owners_of_matrices(engine)


def _connect_owners_of_matrices(engine: Engine) -> None:
    def zeros(runs: list[Run]) -> Tensor:
        size = sum(span.stop - span.start for span, _ in runs)
        return torch.zeros(size, dtype=engine.dtype, device=engine.groups.device)

    for owned in engine.optimizer_shards:
        if owned.role is Role.MATRIX:
            for _ in owned.whole_matrices(MUON_BATCH_ELEMENTS).map(lambda matrices: matrices, zeros):
                pass
