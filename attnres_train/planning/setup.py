"""A configuration placed on a cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from attnres_parallel.roles import Role
from attnres_train.model.cost import Cost
from attnres_train.model.shapes import Footprint, ParameterSpec
from attnres_train.planning.measured import Measured
from attnres_train.schema.config import Config
from attnres_train.training.pipeline import Pipeline


@dataclass(frozen=True)
class Cluster:
    """The hardware that `plan` assumes, or that `tune` has measured."""

    world: int
    node_gpus: int
    gpu_bytes: float
    flops: float  # that one GPU sustains in a pass, a second
    node_link: float  # bytes a second for each GPU, in each direction
    network_link: float
    memory_speed: float = 3e12  # bytes a second
    latency: float = 0  # of one message, in seconds
    routing_spread: float = 0  # the standard deviation of an expert's load in a microbatch, over the mean
    peak_flops: float = math.inf  # for MFU
    measured: Measured | None = None  # its speeds of GEMMs and attention then take the place of `flops`

    @classmethod
    def of(cls, measured: Measured) -> "Cluster":
        """The job on which they were measured. It never uses the links that it has no speeds for."""
        node_link = measured.node_link or measured.network_link or math.inf
        return cls(
            world=measured.world,
            node_gpus=measured.node_gpus,
            gpu_bytes=measured.memory_bytes,
            flops=measured.peak_flops,
            node_link=node_link,
            network_link=measured.network_link or node_link,
            memory_speed=measured.memory_speed,
            latency=measured.latency or 0,
            peak_flops=measured.peak_flops,
            measured=measured,
        )

    def device_for(self, config: Config) -> str:
        if self.measured:
            return self.measured.device
        return "cpu" if config.run.device == "cpu" else "cuda"

    def link(self, span: int) -> float:
        """The speed within a group that step ranges over `span` consecutive ranks."""
        fits_a_node = self.world <= self.node_gpus or self.node_gpus % span == 0
        return self.node_link if fits_a_node else self.network_link


class Setup:
    """What the estimates of memory and time start from."""

    def __init__(self, config: Config, cluster: Cluster, costs: Sequence[Cost] | None = None) -> None:
        self.config = config
        self.cluster = cluster
        self.layout = config.layout(cluster.world)
        device_type = self.device_type = cluster.device_for(config)
        self.node_ranks = cluster.node_gpus if cluster.world > cluster.node_gpus else 0
        self.pipeline = Pipeline(config, self.layout, device_type, self.node_ranks, costs)
        self.dtype = config.train.dtype_on(device_type)
        self.fit = cluster.measured.fit_for(self.pipeline.load.is_compiled) if cluster.measured else None
        self.fast_paths = config.fast_paths_on(device_type)
        self.element_bytes = self.pipeline.load.element_bytes
        self.accumulates_in_products = (
            "fused_wgrad" in self.fast_paths
            and (config.model.backend, config.parallel.engine) == ("torch", "megatron")
            and (device_type, self.dtype) != ("cpu", "bfloat16")
        )
        self.tokens = self.pipeline.message_shape[0]  # of one microbatch on one rank
        self.tensor_bytes = self.tokens * config.model.hidden * self.element_bytes

        costs = list(self.pipeline.costs)
        stages = self.pipeline.plan.stages
        if stages[0].rank != stages[-1].rank:  # tied or not, the last rank holds a head
            tables = 1 + (config.model.mtp_layers > 0 and not config.model.tie_embeddings)
            costs[-1] += Cost(tables=tables * costs[0].tables - costs[-1].tables)
        self.stage_costs = [Cost.total(costs[part]) for part in self.pipeline.parts]

    def rank_cost(self, rank: int) -> Cost:
        return Cost.total(self.stage_costs[stage.index] for stage in self.pipeline.plan.stages_on(rank))

    def replicas(self, kind: str) -> int:
        """The ranks that hold the same shard of a parameter of this kind, as `Cost` names them."""
        parallel = self.config.parallel
        return self.layout.stage_ranks // {"split": parallel.tp, "tables": parallel.tp, "routed": parallel.ep}.get(
            kind, 1
        )

    def held(self, cost: Cost) -> list[tuple[float, int]]:
        """Returns, for each kind of sharding, the elements on one rank and the number of their replicas."""
        by_kind = {"replicated": cost.replicated + cost.small, "split": cost.split + cost.tables, "routed": cost.routed}
        return [
            (size * self.replicas(kind) / self.layout.stage_ranks, self.replicas(kind))
            for kind, size in by_kind.items()
        ]

    @cached_property
    def footprints(self) -> dict[str, Footprint]:
        """The bytes of one token, for each kind of sublayer that the model has."""
        elements = {spec.name: spec.activations(self.pipeline.load) for spec in self.config.model.specs}
        return {kind: Footprint(*(count * self.element_bytes for count in elements[kind])) for kind in elements}

    @cached_property
    def matrices(self) -> list[ParameterSpec]:
        """The matrices of each kind of sublayer that the model has."""
        return [
            parameter
            for spec in self.config.model.specs
            for parameter in spec.parameters().values()
            if parameter.role is Role.MATRIX
        ]
