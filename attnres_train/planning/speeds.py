"""How long each piece of a step takes on a cluster. This is all that the simulation assumes about hardware."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

from attnres_parallel.pipeline.program import Message
from attnres_parallel.runtime.layout import expert_legs
from attnres_train.model.passes import Start, Weight, Work
from attnres_train.optim.config import MUON_ITERATIONS
from attnres_train.planning.setup import Setup
from attnres_train.planning.traffic import residual_traffic

_TILE_ROWS = 128  # a product costs whole tiles of a GPU's kernel
_UPDATE_BYTES = 36  # that the norm and either optimizer move for an owned element


class Speeds:
    """The seconds of each GEMM, collective and update. Without links, every exchange is free."""

    def __init__(self, setup: Setup, with_links: bool = True) -> None:
        self._setup = setup
        self._cluster = setup.cluster
        self._with_links = with_links
        parallel, link = setup.config.parallel, setup.cluster.link
        nodes, within = expert_legs(parallel.ep, setup.node_ranks)
        self._links = {  # the ranks of each, and its speed
            "tensor": (parallel.tp, link(parallel.tp)),
            "context": (parallel.cp, link(parallel.tp * parallel.cp)),
            "expert": (within, link(within)),
            "nodes": (nodes, link(parallel.ep)),
        }
        self._busiest = _busiest_share(setup)
        # gloo sums all of a tensor on every rank, and then keeps a part.
        self._sum_factor = 2 if setup.config.run.device == "cpu" else 1
        self.work = cache(self._work)
        self.exchange = cache(self._exchange)
        self.residual_path = cache(self._residual_path)

    def weight_gradient(self, work: Work) -> float:
        """It reads and writes its float32 sum."""
        assert work.weight
        return self._roofline(work.flops * self._load(work), 8 * work.weight.elements * (work.flops > 0))

    def bucket(self, members: Sequence[Weight], is_sum: bool) -> float:
        """The reduction of its gradients, or the gathering of its weights."""
        cluster = self._cluster
        ranks = self._setup.layout.stage_ranks
        replicas = self._setup.replicas(members[0].kind)
        size = sum(weight.elements for weight in members) * (
            4 * self._sum_factor if is_sum else self._setup.element_bytes
        )
        # Replicas in one node share the network ports of them all.
        ports = max(1, cluster.node_gpus * replicas // ranks)
        return self._over(replicas, size * (1 - 1 / replicas), min(cluster.node_link, ports * cluster.link(ranks)))

    def hop(self, message: Message) -> float:
        """Of one of its tensors."""
        cluster = self._cluster
        stride = self._setup.layout.stage_ranks
        low, high = sorted((message.sender, message.receiver))
        is_local = low * stride // cluster.node_gpus == ((high + 1) * stride - 1) // cluster.node_gpus
        return self._over(2, self._setup.tensor_bytes, cluster.node_link if is_local else cluster.network_link)

    def update(self, rank: int) -> float:
        """With the gradients' norm, and clearing them for the next step."""
        setup, cluster = self._setup, self._cluster
        cost = setup.rank_cost(rank)
        moved = sum(elements * (4 + _UPDATE_BYTES / replicas) for elements, replicas in setup.held(cost))
        flops = 0.0
        if setup.config.optim.name == "muon":
            # Each matrix is done once, so a rank has its share of them, or else a whole one.
            for elements, is_routed in [(cost.routed, True), (cost.split + cost.replicated, False)]:
                shapes = [
                    shape
                    for each in setup.matrices
                    if bool(each.experts) == is_routed
                    for shape in each.shapes.values()
                ]
                short, long = sorted(max(shapes, key=math.prod, default=(1, 1)))
                matrices = math.ceil(elements / (short * long * setup.layout.stage_ranks))
                flops += matrices * MUON_ITERATIONS * short**2 * (4 * long + 2 * short)
        return moved / cluster.memory_speed + flops / cluster.flops + self._over(cluster.world, 0, 1)

    def _work(self, work: Work) -> float:
        if not (work.weight and work.rows):
            return work.flops / self._cluster.flops
        padding = math.ceil(work.rows / _TILE_ROWS) * _TILE_ROWS / work.rows
        return self._roofline(work.flops * padding * self._load(work), self._setup.element_bytes * work.weight.elements)

    def _exchange(self, start: Start) -> float:
        ranks, speed = self._links[start.link]
        factor = self._busiest if start.link in ("expert", "nodes") else self._sum_factor if start.is_sum else 1
        return self._over(ranks, start.elements * self._setup.element_bytes * factor, speed)

    def _residual_path(self, index: int, is_forward: bool) -> float:
        setup = self._setup
        stages = self._setup.pipeline.plan.stages
        stage = stages[index]
        repeats = setup.config.train.recompute == "full"
        forward, backward = residual_traffic(setup.pipeline.scheme, stage.sublayers, stage is stages[-1], repeats)
        if setup.layout.overlaps and stage is not stages[-1] and stages[index + 1].rank != stage.rank:
            backward += 2 * stage.relayed  # their late gradients take an addition of their own
        tensors = forward if is_forward else backward + forward * repeats
        return tensors * setup.tensor_bytes / self._cluster.memory_speed

    def _load(self, work: Work) -> float:
        return self._busiest if work.weight and work.weight.kind == "routed" else 1

    def _roofline(self, flops: float, moved: float) -> float:
        return max(flops / self._cluster.flops, moved / self._cluster.memory_speed)

    def _over(self, ranks: int, size: float, speed: float) -> float:
        """A collective takes a latency for each level of a tree."""
        return self._with_links * (math.ceil(math.log2(ranks)) * self._cluster.latency + size / speed)


def _busiest_share(setup: Setup) -> float:
    """The load of the expert-parallel rank that the others wait for, against an even share."""
    moe, ep = setup.config.model.moe, setup.config.parallel.ep
    if ep == 1:
        return 1
    variance = setup.cluster.routing_spread**2 * ep / moe.experts + 1 / (setup.tokens * moe.top_k)
    return 1 + math.sqrt(variance) * NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))  # the expected largest of `ep`
