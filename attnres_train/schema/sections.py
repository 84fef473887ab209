"""The sections that belong to the run as a whole. The others lie beside their components."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from attnres_parallel.runtime.world import DeviceChoice
from attnres_train.config.typed import Count, Natural, Positive, Range, Width
from attnres_train.kernels.fast_paths import FastPath
from attnres_train.kernels.limits import MOST_POSITIONS
from attnres_train.model.architecture import Recompute


@dataclass(frozen=True)
class TrainConfig:
    """The run's length, its batches, and how a step is computed."""

    steps: Annotated[int, Range(1, 10**9)] = 200
    """The number of optimizer steps in the run, and the length of its learning-rate schedule."""
    stop_at: Count | None = None
    """Save and stop after this step, without changing the schedule."""
    global_batch: Width = 16
    """The number of sequences in a step: a multiple of `micro_batch` x the data-parallel size."""
    micro_batch: Count = 2
    """The number of sequences in one forward and backward pass."""
    seq_len: Annotated[int, Range(1, MOST_POSITIONS)] = 128
    """The number of tokens in a sequence."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the passes. `auto` is `bfloat16` on a GPU and `float32` on a CPU. `float32` means everywhere,
    Muon too."""
    recompute: Recompute = "none"
    """[Activation checkpointing](layouts.md#recomputation): `selective` recomputes the MLPs and experts, and `full`
    whole layers."""
    compile: bool | None = None
    """[Fuse memory-bound chains](performance.md#what-makes-a-step-fast) with `torch.compile`; by default on a GPU."""
    fast_paths: tuple[FastPath, ...] | None = None
    """The [faster forms of a step](performance.md#fast-paths) to use. By default those that have been measured on this
    kind of device."""
    max_skipped_steps: Natural = 5
    """More [bad steps](recovery.md#bad-steps) in a row than this fail the run."""
    spike_sigmas: Positive | None = 6.0
    """A step is skipped if its loss lies this many standard deviations above the recent mean; null is off."""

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
    """Where a run lives, on what it runs, and how long it may take."""

    dir: str = "runs/default"
    """The [run folder](monitoring.md#the-run-folder). The same one again resumes."""
    seed: Annotated[int, Range(0, 2**64 - 1)] = 0
    """The seed of the initial weights and of the order of samples."""
    device: DeviceChoice = "auto"
    """Where to train. `auto` is `cuda` if torch sees a GPU."""
    share_gpus: bool = False
    """Allow more ranks than GPUs on a node. They talk over sockets, so it is for trials only."""
    check_links: bool = True
    """With several nodes, [test the network](launching.md#the-check-of-the-links) before the model is built."""
    time_limit_minutes: Positive | None = None
    """Save and stop once the process has run for this many minutes."""
    timeout_seconds: Positive = 600.0
    """A step that takes longer [ends the job](recovery.md#dead-and-stuck-ranks)."""
    slow_timeout_seconds: Positive = 3600.0
    """The time limit, in place of `run.timeout_seconds`, for the start with its first step, for validation and for
    saving."""


@dataclass(frozen=True)
class LogConfig:
    """How often metrics are logged."""

    every: Natural = 10
    """The number of steps between logged rows; 0 is off. Each start's first and last steps are always logged."""
    peak_tflops: Positive | None = None
    """One GPU's peak TFLOP/s, for MFU. Known for A100, H100 and H200."""


@dataclass(frozen=True)
class EvalConfig:
    """Validation during training."""

    every: Natural = 100
    """Steps between validations; 0 is off. Otherwise the last step is validated too."""
    batches: Annotated[int, Range(1, 2**16)] = 8
    """The number of global batches in a validation, shared among the held-out sources. They are the same each time."""

    def batches_each(self, sources: int) -> int:
        return math.ceil(self.batches / sources)


@dataclass(frozen=True)
class DiagnosticsConfig:
    """How often the flow through depth is measured."""

    every: Natural = 100
    """Steps between [depth diagnostics](monitoring.md#depth-diagnostics); 0 is off. Otherwise the last step has them
    too."""


@dataclass(frozen=True)
class ProfileConfig:
    """Which steps the profiler traces."""

    steps: tuple[Count, ...] = ()
    """The steps of which the profiler writes a [trace](performance.md#profiling-a-run)."""
    ranks: tuple[Natural, ...] = (0,)
    """The ranks that write a trace at `profile.steps`."""


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, which are kept, and where a new run's weights come from."""

    every: Natural = 100
    """Steps between saves; 0 is off. The last step is always saved."""
    keep: Natural = 3
    """How many of the newest checkpoints are kept; 0 keeps all."""
    keep_every: Natural = 0
    """Also save at multiples of this step, and keep those for good."""
    background: bool = True
    """Write checkpoints asynchronously, while training goes on."""
    init_from: str | None = None
    """A run, checkpoint or [Hugging Face folder](export.md#starting-a-run-from-a-folder) whose weights a new run starts
    from."""


@dataclass(frozen=True)
class WandbConfig:
    """Logging to Weights & Biases."""

    mode: Literal["online", "offline", "disabled"] = "online"
    """Whether to log to [W&B](monitoring.md#wb) at once, to files for `wandb sync`, or not at all."""
    project: str | None = None
    """The W&B project that the run belongs to; by default `$WANDB_PROJECT`, or else `attnres`."""
    entity: str | None = None
    """The W&B user or team; by default `$WANDB_ENTITY`, or else that of the login."""
    name: str | None = None
    """The run's name in W&B; by default `$WANDB_NAME`, or else that of its folder."""
