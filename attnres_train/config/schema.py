"""The whole configuration, and the rules that span its sections. Nothing here imports torch."""

from dataclasses import dataclass, replace
from typing import Literal

from attnres_parallel.errors import require
from attnres_parallel.layout import Layout, ParallelConfig
from attnres_parallel.world import DeviceChoice
from attnres_train.config.typed import Count, Natural, Positive
from attnres_train.data.config import DataConfig
from attnres_train.model.config import FP8_ALIGNMENT, ModelConfig, Recompute
from attnres_train.optim.config import OptimConfig
from attnres_train.residual.config import ResidualConfig


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 200
    stop_at: Count | None = None
    global_batch: Count = 16
    micro_batch: Count = 2
    seq_len: Count = 128
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    recompute: Recompute = "none"
    compile: bool | None = None  # by default, on a GPU
    max_skipped_steps: Natural = 5
    spike_sigmas: Positive | None = 6.0

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)

    def compiles_on(self, device_type: str) -> bool:
        return device_type == "cuda" if self.compile is None else self.compile

    def dtype_on(self, device_type: str) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if device_type == "cuda" else "float32"  # most CPUs emulate bf16, slowly


@dataclass(frozen=True)
class RunConfig:
    dir: str = "runs/default"
    seed: Natural = 0
    device: DeviceChoice = "auto"
    share_gpus: bool = False
    time_limit_minutes: Positive | None = None
    timeout_seconds: Positive = 600.0  # for a step
    slow_timeout_seconds: Positive = 3600.0  # for the start with its first step, validation and saving


@dataclass(frozen=True)
class LogConfig:
    every: Natural = 10
    peak_tflops: Positive | None = None


@dataclass(frozen=True)
class EvalConfig:
    every: Natural = 100
    batches: Count = 8


@dataclass(frozen=True)
class DiagnosticsConfig:
    every: Natural = 100


@dataclass(frozen=True)
class ProfileConfig:
    steps: tuple[Count, ...] = ()
    ranks: tuple[Natural, ...] = (0,)


@dataclass(frozen=True)
class CheckpointConfig:
    every: Natural = 100
    keep: Natural = 3
    keep_every: Natural = 0
    background: bool = True
    init_from: str | None = None


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["online", "offline", "disabled"] = "online"
    project: str = "attnres"
    entity: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    residual: ResidualConfig
    optim: OptimConfig
    parallel: ParallelConfig
    data: DataConfig
    train: TrainConfig
    run: RunConfig
    log: LogConfig
    eval: EvalConfig
    diagnostics: DiagnosticsConfig
    profile: ProfileConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig

    def __post_init__(self) -> None:
        model, heads = self.model, self.residual.heads
        require(
            model.hidden % heads == 0,
            f"residual.heads={heads} must divide model.hidden={model.hidden}. Choose a divisor of it.",
        )
        require(
            not (self.optim.qk_clip and model.qk_norm and "gqa" in model.kinds),
            f"optim.qk_clip={self.optim.qk_clip} scales weights, which model.qk_norm=true undoes. Choose one of them.",
        )
        require(
            model.backend != "te" or self.train.dtype != "float32",
            "model.backend=te multiplies float32 as TF32, and train.dtype=float32 promises float32 everywhere. "
            "Set train.dtype=bfloat16, or model.backend=torch.",
        )
        require(
            model.backend != "te" or self.parallel.engine != "deepspeed",
            "model.backend=te does not work with parallel.engine=deepspeed. Set model.backend=torch, or use "
            "parallel.engine=megatron.",
        )

    def on_torch(self) -> "Config":
        """The same model without Transformer Engine and DeepSpeed, which only training uses."""
        parallel = replace(self.parallel, engine="megatron", zero=None, offload="none")
        return replace(self, model=replace(self.model, backend="torch", fp8=None), parallel=parallel)

    def layout(self, world: int) -> Layout:
        """The layout on `world` ranks, once the model and the batch are known to fit it."""
        layout, train, parallel = Layout(self.parallel, world), self.train, self.parallel
        layout.check_depth(self.model.sublayers)
        self.model.check_sharding(parallel)
        multiple = train.micro_batch * layout.dp
        require(
            train.global_batch % multiple == 0,
            f"train.global_batch={train.global_batch} must be a multiple of train.micro_batch="
            f"{train.micro_batch} x {layout.dp} data-parallel rank(s). Set it to "
            f"{train.global_batch + -train.global_batch % multiple}, or change train.micro_batch.",
        )
        require(
            train.seq_len % (parallel.tp * parallel.cp) == 0,
            f"train.seq_len={train.seq_len} must be a multiple of parallel.tp={parallel.tp} x "
            f"parallel.cp={parallel.cp}, which split each sequence. Round it, or lower these.",
        )
        ranks = FP8_ALIGNMENT * parallel.tp * parallel.cp
        require(
            not self.model.fp8 or train.micro_batch * train.seq_len % ranks == 0,
            f"train.micro_batch={train.micro_batch} x train.seq_len={train.seq_len} must be a multiple of {ranks}, "
            f"for model.fp8={self.model.fp8}. Round train.seq_len.",
        )
        require(
            not self.profile.steps or any(rank < world for rank in self.profile.ranks),
            f"profile.ranks={list(self.profile.ranks)} names none of the job's {world} rank(s). Count them from 0.",
        )
        return layout
