"""How long each piece of a step takes on a cluster. This is all that the simulation assumes about hardware."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

from attnres_parallel.pipeline.program import Message
from attnres_parallel.runtime.layout import expert_levels, replica_levels
from attnres_train.model.passes import Computation, StartCollective, TracedWeight
from attnres_train.optim.config import MUON_ITERATIONS
from attnres_train.planning.setup import Setup
from attnres_train.planning.traffic import residual_traffic

_TILE_ROWS = 128  # a GEMM costs whole tiles of a GPU's kernel
_UPDATE_BYTES = 36  # that the norm and either optimizer move for an owned element
_EXPERT_TRIPS = 4  # of an expert's input and output through memory: its GEMM, the sorting, the activation and the sum


class ReductionSeconds(NamedTuple):
    """The parts of a bucket's reduction. Only a two-byte reduction has more than `link`."""

    link: float
    within_node: float = 0  # ahead of `link`
    copying: float = 0  # the rank's own work when it starts
    adding: float = 0  # and at the end of the step


class Speeds:
    """The seconds of each GEMM, collective and update. Without links, every collective is free."""

    def __init__(self, setup: Setup, with_links: bool = True) -> None:
        self._setup = setup
        self._cluster = setup.cluster
        self._with_links = with_links
        parallel, link = setup.config.parallel, setup.cluster.link
        nodes, within = expert_levels(parallel.ep, setup.node_ranks)
        self._links = {  # the ranks of each, and its speed
            "tensor": (parallel.tp, link(parallel.tp)),
            "context": (parallel.cp, link(parallel.tp * parallel.cp)),
            "expert": (within, link(within)),
            "nodes": (nodes, link(parallel.ep)),
        }
        self._busiest = _busiest_share(setup)
        # gloo sums all of a tensor on every rank, and then keeps a part.
        self._sum_factor = 2 if setup.device_type == "cpu" else 1
        self.work = cache(self._work)
        self.weight_gradient = cache(self._weight_gradient)
        self.collective = cache(self._collective)
        self.residual_path = cache(self._residual_path)

    def gather(self, members: Sequence[TracedWeight]) -> float:
        """Returns the seconds to gather a bucket's weights."""
        return self._ring(members, self._setup.element_bytes)

    def clearing(self, members: Sequence[TracedWeight]) -> float:
        """Returns the seconds to clear a bucket's gradients."""
        return 4 * sum(weight.elements for weight in members) / self._cluster.memory_speed

    def reduction(self, members: Sequence[TracedWeight]) -> ReductionSeconds:
        """Returns the seconds to reduce a bucket's gradients."""
        setup, cluster = self._setup, self._cluster
        nodes, within = replica_levels(setup.layout.stage_ranks, setup.replicas(members[0].kind), setup.node_ranks)
        if nodes == 1 or setup.element_bytes == 4:
            return ReductionSeconds(self._ring(members, 4 * self._sum_factor))
        elements = sum(weight.elements for weight in members)
        crossing = elements / within
        memory = self._with_links / cluster.memory_speed
        return ReductionSeconds(
            link=self._over(nodes, 2 * crossing * (1 - 1 / nodes), cluster.network_link),
            within_node=self._over(within, 4 * self._sum_factor * (elements - crossing), cluster.node_link),
            copying=(8 * elements * (within > 1) + 6.5 * crossing) * memory,
            adding=2 * crossing * memory,
        )

    def hop(self, message: Message) -> float:
        """Returns the seconds to send one of the message's tensors."""
        cluster = self._cluster
        stride = self._setup.layout.stage_ranks
        low, high = sorted((message.sender, message.receiver))
        is_local = low * stride // cluster.node_gpus == ((high + 1) * stride - 1) // cluster.node_gpus
        return self._over(2, self._setup.tensor_bytes, cluster.node_link if is_local else cluster.network_link)

    def update(self, rank: int) -> float:
        """Returns the seconds of the update, with the gradients' norm."""
        setup, cluster = self._setup, self._cluster
        cost = setup.rank_cost(rank)
        moved = sum(elements * _UPDATE_BYTES / replicas for elements, replicas in setup.held(cost))
        seconds = 0.0
        if setup.config.optim.name == "muon":
            # Each matrix is done once, so a rank has its share of them, or else a whole one.
            for elements, is_routed in [(cost.routed, True), (cost.split + cost.replicated, False)]:
                shapes = [
                    (rows // (matrix.heads.get(name, 1) if setup.config.optim.muon_per_head else 1), columns)
                    for matrix in setup.matrices
                    if bool(matrix.experts) == is_routed
                    for name, (rows, columns) in matrix.shapes.items()
                ]
                short, long = sorted(max(shapes, key=math.prod, default=(1, 1)))
                matrices = math.ceil(elements / (short * long * setup.layout.stage_ranks))
                flops = matrices * MUON_ITERATIONS * short**2 * (4 * long + 2 * short)
                seconds += flops / (
                    cluster.measured.dense_gemms.at(long, short, short) if cluster.measured else cluster.flops
                )
        if fit := setup.fit:
            seconds += fit.update_seconds
            moved *= fit.update_trips
        return seconds + moved / cluster.memory_speed + self._over(cluster.world, 0, 1)

    def _work(self, work: Computation) -> float:
        if work.weight and work.rows:
            tiled_rows = math.ceil(work.rows / _TILE_ROWS) * _TILE_ROWS
            return self._gemm(work, tiled_rows / work.rows, self._setup.element_bytes * work.weight.elements)
        measured = self._cluster.measured
        return work.flops / (measured.attention_flops if measured else self._cluster.flops)

    def _weight_gradient(self, work: Computation) -> float:
        """It reads and writes its float32 sum."""
        assert work.weight
        return self._gemm(work, 1, 8 * work.weight.elements) if work.flops else 0

    def _gemm(self, work: Computation, padding: float, weight_bytes: float) -> float:
        """It includes the small operations around it.

        The assumed speed includes those, unless they outlast the GEMM.
        """
        assert work.weight
        cluster, fit = self._cluster, self._setup.fit
        inputs, outputs = work.weight.sides
        is_routed = work.weight.kind == "routed"
        flops = work.flops * (self._busiest if is_routed else 1)
        activation_bytes = flops / (2 * inputs * outputs) * (inputs + outputs) * self._setup.element_bytes
        if not cluster.measured:
            moved = max(weight_bytes, _EXPERT_TRIPS * activation_bytes * is_routed)
            return max(flops * padding / cluster.flops, moved / cluster.memory_speed)
        table = cluster.measured.grouped_gemms if is_routed else cluster.measured.dense_gemms
        seconds = max(flops / table.at(work.rows, inputs, outputs), weight_bytes / cluster.memory_speed)
        if not fit:
            return seconds
        seconds += fit.activation_trips * activation_bytes / cluster.memory_speed
        launch = fit.launch_seconds * cluster.measured.launch_factors.get(self._setup.config.train.recompute, 1)
        # A GPU runs its kernels while the host launches the next.
        return max(seconds, launch) if self._setup.device_type == "cuda" else seconds + launch

    def _ring(self, members: Sequence[TracedWeight], element_bytes: float) -> float:
        cluster = self._cluster
        ranks = self._setup.layout.stage_ranks
        replicas = self._setup.replicas(members[0].kind)
        size = sum(weight.elements for weight in members) * element_bytes
        # Replicas in one node share the network ports of them all.
        ports = max(1, cluster.node_gpus * replicas // ranks)
        return self._over(replicas, size * (1 - 1 / replicas), min(cluster.node_link, ports * cluster.link(ranks)))

    def _collective(self, start: StartCollective) -> float:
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
