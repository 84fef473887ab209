"""The whole configuration, and the rules that span its sections. Nothing here imports torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from attnres_parallel.errors import require
from attnres_parallel.layout import Layout, ParallelConfig
from attnres_parallel.world import DeviceChoice
from attnres_train.config.fast_paths import DEFAULT_FAST_PATHS, FastPath, FastPaths
from attnres_train.config.typed import Count, Natural, Positive
from attnres_train.data.config import DataConfig
from attnres_train.model.config import FP8_ALIGNMENT, ModelConfig, Recompute
from attnres_train.optim.config import OptimConfig
from attnres_train.residual.config import ResidualConfig


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 200
    """The length of the run and of its schedule."""
    stop_at: Count | None = None
    """Save and stop after this step, without changing the schedule."""
    global_batch: Count = 16
    """Sequences a step: a multiple of micro_batch x data-parallel ranks."""
    micro_batch: Count = 2
    """Sequences a pass."""
    seq_len: Count = 128
    """Tokens a sequence."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is `bfloat16` on a GPU and `float32` on a CPU. `float32` means everywhere, Muon too."""
    recompute: Recompute = "none"
    """See [recomputation](layouts.md#recomputation)."""
    compile: bool | None = None
    """[Fuse memory-bound chains](performance.md#what-makes-a-step-fast) with `torch.compile`; by default on a GPU."""
    fast_paths: tuple[FastPath, ...] | None = None
    """The [faster forms of a step](performance.md#fast-paths) to use. By default those that have been measured on this
    kind of device."""
    max_skipped_steps: Natural = 5
    """More [bad steps](recovery.md#bad-steps) in a row than this fail the run."""
    spike_sigmas: Positive | None = 6.0
    """What counts as a loss spike; null is off."""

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
    """The [run folder](monitoring.md#the-run-folder). The same one again resumes."""
    seed: Natural = 0
    """Of the initial weights and the order of samples."""
    device: DeviceChoice = "auto"
    """`auto` is `cuda` if torch sees a GPU."""
    share_gpus: bool = False
    """Allow more ranks than GPUs on a node. They talk over sockets, so it is for trials only."""
    time_limit_minutes: Positive | None = None
    """Save and stop once this process is that old."""
    timeout_seconds: Positive = 600.0
    """A step that takes longer [ends the job](recovery.md#dead-and-stuck-ranks)."""
    slow_timeout_seconds: Positive = 3600.0
    """The same for the start with its first step, for validation and for saving."""


@dataclass(frozen=True)
class LogConfig:
    every: Natural = 10
    """Steps between rows; 0 is off. Each start's first and last steps are always logged."""
    peak_tflops: Positive | None = None
    """One rank's peak, for MFU. Known for A100, H100 and H200."""


@dataclass(frozen=True)
class EvalConfig:
    every: Natural = 100
    """Steps between validations; 0 is off. Otherwise the last step is validated too."""
    batches: Count = 8
    """Global batches, shared among the held-out sources; the same each time."""

    def batches_each(self, sources: int) -> int:
        return math.ceil(self.batches / sources)


@dataclass(frozen=True)
class DiagnosticsConfig:
    every: Natural = 100
    """Steps between [depth diagnostics](monitoring.md#depth-diagnostics); 0 is off. Otherwise the last step has them
    too."""


@dataclass(frozen=True)
class ProfileConfig:
    steps: tuple[Count, ...] = ()
    """Write a [trace](performance.md#profiling-a-run) of each."""
    ranks: tuple[Natural, ...] = (0,)
    """The ranks that write one."""


@dataclass(frozen=True)
class CheckpointConfig:
    every: Natural = 100
    """Steps between saves; 0 is off. The last step is always saved."""
    keep: Natural = 3
    """The newest ones; 0 keeps all."""
    keep_every: Natural = 0
    """Also save at multiples of this step, and keep those for good."""
    background: bool = True
    """Write while training goes on."""
    init_from: str | None = None
    """A run, checkpoint or [Hugging Face folder](export.md#starting-a-run-from-a-folder) whose weights a new run starts
    from."""


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["online", "offline", "disabled"] = "online"
    """See [W&B](monitoring.md#wb)."""
    project: str = "attnres"
    """Of the W&B run."""
    entity: str | None = None
    """By default the login's."""
    name: str | None = None
    """By default the run folder's."""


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
        require(
            not (model.fp8 and self.parallel.engine == "deepspeed" and self.parallel.zero_stage == 3),
            f"model.fp8={model.fp8} keeps rounded copies of whole weights through a step, which would undo "
            "parallel.zero=3. Set parallel.zero=2, or model.fp8=null.",
        )
        for path, obstacle in self._obstacles().items():
            require(
                path not in (self.train.fast_paths or ()),
                f"train.fast_paths has {path}, which does not work with {obstacle}. Leave out one of them.",
            )

    def fast_paths_on(self, device_type: str) -> FastPaths:
        """The default is those of the device's that work with the other keys."""
        if self.train.fast_paths is None:
            return DEFAULT_FAST_PATHS[device_type].difference(self._obstacles())
        return frozenset(self.train.fast_paths)

    def _obstacles(self) -> dict[FastPath, str]:
        model, parallel = self.model, self.parallel
        obstacles: list[tuple[FastPath, object, str]] = [
            ("cuda_graphs", parallel.ep > 1, f"parallel.ep={parallel.ep}, whose exchanges wait for the routing"),
            ("cuda_graphs", self.data.separate_documents, "data.separate_documents=true, whose shapes vary"),
            ("cuda_graphs", parallel.engine == "deepspeed", "parallel.engine=deepspeed"),
            ("cuda_graphs", model.backend == "te", "model.backend=te"),
            ("fused_experts", model.backend == "te", "model.backend=te"),
            ("fused_experts", model.fp8, f"model.fp8={model.fp8}"),
        ]
        return {path: obstacle for path, is_present, obstacle in obstacles if is_present}

    def on_torch(self) -> "Config":
        """The same model without Transformer Engine, FP8 and DeepSpeed, which only training uses."""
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
        require(
            self.model.lanes(parallel.tp, parallel.cp) == 1 or train.seq_len % (2 * parallel.cp) == 0,
            f"train.seq_len={train.seq_len} must be a multiple of 2 x parallel.cp={parallel.cp}, since several ranks "
            "share each head. Round it, or lower parallel.cp.",
        )
        tokens = FP8_ALIGNMENT * parallel.tp * parallel.cp
        require(
            not self.model.fp8 or train.micro_batch * train.seq_len % tokens == 0,
            f"train.micro_batch={train.micro_batch} x train.seq_len={train.seq_len} must be a multiple of {tokens}, "
            f"for model.fp8={self.model.fp8}. Round train.seq_len.",
        )
        require(
            not self.profile.steps or any(rank < world for rank in self.profile.ranks),
            f"profile.ranks={list(self.profile.ranks)} names none of the job's {world} rank(s). Count them from 0.",
        )
        return layout
