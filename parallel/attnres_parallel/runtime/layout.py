"""The `parallel` section of the configuration, and what it means for a given number of ranks."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from attnres_parallel.runtime.errors import require

MOST_RANKS = 2**18
Schedule = Literal["1f1b", "interleaved", "zbv"]


@dataclass(frozen=True)
class ParallelConfig:
    """How the model is spread over the ranks. Data parallelism takes those that are left."""

    tp: int = 1
    """The tensor-parallel size, always with sequence parallelism; see [layouts](parallelism.md)."""
    pp: int = 1
    """The pipeline-parallel size."""
    vpp: int = 1
    """Virtual pipeline stages on each pipeline rank. `zbv` always has two."""
    ep: int = 1
    """The expert-parallel size: the ranks over which a layer's experts are spread."""
    cp: int = 1
    """The context-parallel size: the ranks that split each sequence, with Ulysses all-to-alls."""
    schedule: Literal["auto", "1f1b", "interleaved", "zbv"] = "auto"
    """The pipeline schedule. `auto` is `1f1b` with one stage a rank, and `interleaved` with more."""
    block_cache: bool = True
    """Keep finished blocks on a pipeline rank. False sends every block over every hop, as a baseline."""
    overlap: bool = True
    """[Overlap communication](parallelism.md#overlapping-communication) with computation. False waits for each
    collective, as a baseline."""
    cuts: tuple[int, ...] | None = None
    """The number of sublayers ahead of each stage boundary, such as `[8,16,22]`. By default they are balanced by
    cost."""
    engine: Literal["megatron", "deepspeed"] = "megatron"
    """`megatron` is our own executor on Megatron-Core's process groups, with a ZeRO-1 optimizer. The other is
    [DeepSpeed](parallelism.md#deepspeed)."""
    zero: int | None = None
    """DeepSpeed's ZeRO stage: 1, 2 or 3. Null means 2."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """With DeepSpeed, `optimizer` keeps master weights and optimizer state on the host. `all` adds the weights, and
    needs stage 3."""

    def __post_init__(self) -> None:
        if self.engine == "deepspeed":
            self._check_deepspeed()
            return
        for key, unset in {"zero": "null", "offload": "none"}.items():
            require(
                getattr(self, key) in (None, "none"),
                f"parallel.{key}={getattr(self, key)} is DeepSpeed's, but parallel.engine=megatron, which always "
                f"shards its optimizer and offloads nothing. Set parallel.engine=deepspeed, or parallel.{key}={unset}.",
            )

    def _check_deepspeed(self) -> None:
        require(self.zero_stage in (1, 2, 3), f"parallel.zero={self.zero} must be 1, 2 or 3.")
        require(
            self.offload != "all" or self.zero_stage == 3,
            f"parallel.offload=all offloads the weights too, which ZeRO stage {self.zero_stage} keeps whole on every "
            "rank. Set parallel.zero=3, or parallel.offload=optimizer.",
        )
        served: dict[str, list[object]] = {"tp": [1], "ep": [1], "pp": [1], "vpp": [1], "schedule": ["auto", "1f1b"]}
        for key, values in served.items():
            require(
                getattr(self, key) in values,
                f"parallel.{key}={getattr(self, key)} does not work with parallel.engine=deepspeed, where every rank "
                f"runs the whole model. Set parallel.{key}={values[0]}, or use parallel.engine=megatron.",
            )

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage that DeepSpeed takes."""
        return 2 if self.zero is None else self.zero


@dataclass(frozen=True)
class Layout:
    """A parallel configuration on `world` ranks. Making one checks that it is possible."""

    config: ParallelConfig
    world: int

    def __post_init__(self) -> None:
        config = self.config
        for key in ("tp", "pp", "vpp", "ep", "cp"):
            require(getattr(config, key) >= 1, f"parallel.{key}={getattr(config, key)} must be at least 1.")
            require(getattr(config, key) <= 2**12, f"parallel.{key}={getattr(config, key)} must be at most {2**12}.")
        require(self.world <= MOST_RANKS, f"A job may have {MOST_RANKS} ranks, not {self.world}.")
        sizes = " x ".join(f"parallel.{key}={getattr(config, key)}" for key in ("pp", "tp", "cp"))
        require(
            self.world % self.replica_ranks == 0,
            f"{sizes} takes {self.replica_ranks} ranks for one copy of the model, but the job has "
            f"{self.world}. Launch a multiple of {self.replica_ranks} ranks (torchrun --nproc-per-node), "
            "or lower these sizes.",
        )
        require(
            self.stage_ranks % config.ep == 0,
            f"parallel.ep={config.ep} must divide the {self.stage_ranks} rank(s) of one pipeline stage "
            f"({self.world} in all, parallel.pp={config.pp}). Lower it, or launch more ranks.",
        )
        require(
            config.schedule != "1f1b" or config.vpp == 1,
            f"parallel.schedule=1f1b runs one chunk a rank, but parallel.vpp={config.vpp}. "
            "Set parallel.schedule=interleaved or parallel.vpp=1.",
        )
        require(
            config.schedule != "zbv" or config.vpp <= 2,
            f"parallel.schedule=zbv runs two chunks a rank, but parallel.vpp={config.vpp}. "
            "Set parallel.vpp=2 or parallel.schedule=interleaved.",
        )

    @property
    def replica_ranks(self) -> int:
        return self.config.pp * self.config.tp * self.config.cp

    @property
    def stage_ranks(self) -> int:
        return self.world // self.config.pp

    @property
    def dp(self) -> int:
        return self.world // self.replica_ranks

    @property
    def schedule(self) -> Schedule:
        if self.config.schedule == "auto":
            return "1f1b" if self.config.vpp == 1 else "interleaved"
        return self.config.schedule

    @property
    def overlaps(self) -> bool:
        """DeepSpeed has its own ways."""
        return self.config.overlap and self.config.engine == "megatron"

    @property
    def defers_wgrads(self) -> bool:
        """Whether passes have exchanges, and put off weight gradients to run under them."""
        return self.overlaps and self.config.tp * self.config.cp * self.config.ep > 1

    @property
    def splits_backward(self) -> bool:
        """Whether weight gradients get a pass of their own."""
        return self.schedule == "zbv" or self.defers_wgrads

    @property
    def chunks(self) -> int:
        """Stages on each rank. The V has two arms, whether or not `vpp` says so."""
        return 2 if self.schedule == "zbv" else self.config.vpp

    @property
    def placement(self) -> list[int]:
        """The pipeline rank of each stage."""
        return placement(self.schedule, self.config.pp, self.chunks)

    def check_depth(self, sublayers: int) -> None:
        stages = len(self.placement)
        cuts = self.config.cuts
        shape = f"parallel.pp={self.config.pp} x parallel.vpp={self.chunks} makes {stages} stage(s)"
        if cuts is None:
            require(
                stages <= sublayers,
                f"{shape}, but model.layers={sublayers // 2} has only {sublayers} sublayers. "
                "Lower parallel.pp or parallel.vpp, or add layers.",
            )
            return
        require(
            len(cuts) == stages - 1,
            f"parallel.cuts={list(cuts)} must have {stages - 1} entries, one for each hop: {shape}.",
        )
        require(
            all(before < after for before, after in pairwise([-1, *cuts, sublayers + 1])),
            f"parallel.cuts={list(cuts)} counts the sublayers ahead of each hop, so it must rise strictly "
            f"and stay within 0 to {sublayers}.",
        )


def expert_levels(ep: int, node_ranks: int) -> tuple[int, int]:
    """The nodes that an expert group spans, and its ranks in each. 0 stands for a node that holds the whole job."""
    within = math.gcd(ep, node_ranks)
    return ep // within, within


def replica_levels(stage_ranks: int, replicas: int, node_ranks: int) -> tuple[int, int]:
    """The nodes that a shard's replicas span, and the replicas in each. They are evenly spaced in their stage."""
    stride = stage_ranks // replicas
    neighbours = math.gcd(stage_ranks, node_ranks)
    within = neighbours // stride if neighbours % stride == 0 else 1
    return replicas // within, within


def splits_product(exchanged_width: int, other_width: int) -> bool:
    """Whether a tensor-parallel product takes this rank's rows apart from the others', under its collective.

    That costs a copy of the other side, and a GPU's memory is about ten times as fast as its links.
    """
    return 8 * exchanged_width >= other_width


def placement(schedule: Schedule, ranks: int, chunks: int) -> list[int]:
    """The rank of each stage."""
    if schedule == "zbv":
        return [*range(ranks), *reversed(range(ranks))]
    return list(range(ranks)) * chunks
