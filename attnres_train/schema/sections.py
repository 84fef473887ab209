"""The sections that belong to the run as a whole. The others lie beside their components."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.world import DeviceChoice
from attnres_train.config.traits import Affects, History, MayChange
from attnres_train.config.typed import Count, FrozenDict, Natural, Positive, Range, Width
from attnres_train.kernels.fast_paths import FastPath
from attnres_train.kernels.limits import MOST_POSITIONS
from attnres_train.model.architecture import Recompute


@dataclass(frozen=True)
class TrainConfig:
    """The run's length, its batches, and how a step is computed."""

    steps: Annotated[int, Range(1, 10**9)] = 200
    """The number of optimizer steps in the run, and the length of its learning-rate schedule."""
    tokens: Count | None = None
    """The run's length in [tokens](recipes.md#lengths-in-tokens), in place of `steps`; rounded up to a whole step."""
    stop_at: Annotated[Count | None, Affects.NOTHING] = None
    """Save and stop after this step, without changing the schedule."""
    global_batch: Annotated[Width, MayChange.ANY_TIME] = 16
    """The number of sequences in a step: a multiple of `micro_batch` x the data-parallel size."""
    start_batch: Width | None = None
    """With a [batch ramp](recipes.md#a-batch-ramp), the number of sequences in the first step."""
    batch_increment: Width | None = None
    """The number of sequences by which the ramp rises at a time; by default `start_batch`."""
    ramp_tokens: Count | None = None
    """The number of tokens after which the ramp reaches `global_batch`."""
    micro_batch: Annotated[Count, Affects.NOTHING, MayChange.ANY_TIME] = 2
    """The number of sequences in one forward and backward pass."""
    seq_len: Annotated[int, Range(1, MOST_POSITIONS), MayChange.IN_STAGE] = 128
    """The number of tokens in a sequence."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the passes. `auto` is `bfloat16` on a GPU and `float32` on a CPU. `float32` means everywhere,
    Muon too."""
    recompute: Annotated[Recompute, Affects.NOTHING, MayChange.ANY_TIME] = "none"
    """[Activation checkpointing](parallelism.md#recomputation): `selective` recomputes the MLPs and experts, and `full`
    whole layers."""
    compile: Annotated[bool | None, Affects.NOTHING] = None
    """[Fuse memory-bound chains](performance.md#what-makes-a-step-fast) with `torch.compile`; by default on a GPU."""
    fast_paths: Annotated[tuple[FastPath, ...] | None, Affects.NOTHING] = None
    """The [faster forms of a step](performance.md#fast-paths) to use. By default those that have been measured on this
    kind of device."""
    max_skipped_steps: Natural = 5
    """More [bad steps](launching.md#bad-steps) in a row than this fail the run."""
    spike_sigmas: Positive | None = 6.0
    """A step is skipped if its loss lies this many standard deviations above the recent mean; null is off."""

    def __post_init__(self) -> None:
        require(
            bool(self.start_batch) == bool(self.ramp_tokens) and (self.start_batch or not self.batch_increment),
            "A batch ramp needs both train.start_batch and train.ramp_tokens. Set both, or none of its keys.",
        )

    def batch_after(self, tokens: int) -> tuple[int, float]:
        """The global batch of the step that follows so many tokens, and the count at which it next rises."""
        if (
            not (self.start_batch and self.ramp_tokens)
            or tokens >= self.ramp_tokens
            or self.start_batch >= self.global_batch
        ):
            return self.global_batch, math.inf
        increment = self.batch_increment or self.start_batch
        rises = -((self.start_batch - self.global_batch) // increment)
        done = tokens * rises // self.ramp_tokens
        return self.start_batch + done * increment, -(-(done + 1) * self.ramp_tokens // rises)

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
    seed: Annotated[int, Range(0, 2**64 - 1), Affects.TRAINING, MayChange.IN_NEW_RUN, History.UNCHECKED] = 0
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
    """A step that takes longer [ends the job](launching.md#dead-and-stuck-ranks)."""
    slow_timeout_seconds: Positive = 3600.0
    """The time limit, in place of `run.timeout_seconds`, for the start with its first step, for validation and for
    saving."""
    import_paths: tuple[str, ...] = ()
    """Further folders in which to look for [your classes](api.md#extending-the-trainer). `tune` adds those that it has
    used."""


@dataclass(frozen=True)
class LogConfig:
    """How often metrics are logged."""

    every: Natural = 10
    """The number of steps between logged rows; 0 is off. Each start's first and last steps are always logged."""
    peak_tflops: Positive | None = None
    """One GPU's peak TFLOP/s, for MFU. Known for A100, H100 and H200."""
    by_layer: bool = True
    """Measure [norms and routing by layer](monitoring.md#by-layer) at every `every` steps."""
    tensorboard: bool = False
    """Also log to `tensorboard/` in the run folder. It needs the `tensorboard` extra."""


@dataclass(frozen=True)
class EvalConfig:
    """Validation during training."""

    every: Natural = 100
    """Steps between validations; 0 is off. Otherwise the last step is validated too."""
    batches: Annotated[int, Range(1, 2**16), Affects.VALIDATION, History.UNCHECKED] = 8
    """The number of global batches in a validation, shared among the held-out sources. They are the same each time."""
    tokens: Annotated[Annotated[int, Range(1, 2**32)] | None, Affects.VALIDATION, History.UNCHECKED] = None
    """The same in tokens, in place of `batches`, so that runs with different batches score the same samples."""
    tasks: tuple[str, ...] = ()
    """[lm-evaluation-harness tasks](evaluate.md#during-training) to score during training, named as for `eval
    --tasks`."""
    tasks_every: Natural = 1000
    """Steps between those scorings; 0 is off. The last step is always scored."""
    tasks_limit: Count | None = None
    """The number of examples to score of each task; by default all."""

    def samples_each(self, sources: int, train: TrainConfig) -> int:
        if self.tokens:
            return math.ceil(self.tokens / train.seq_len / sources)
        return math.ceil(self.batches / sources) * train.global_batch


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
    init_from: Annotated[str | None, Affects.TRAINING] = None
    """A run, checkpoint or [Hugging Face folder](open-models.md#starting-from-an-open-model) whose weights a new run
    starts from. It may also be a name on the Hugging Face Hub."""
    fork_from: Annotated[str | None, Affects.TRAINING] = None
    """A checkpoint of another run, which this `run.dir` [goes on from](recipes.md#a-cool-down) with
    its step, optimizer state and place in the data."""
    dir: str | None = None
    """A folder or [URL](recipes.md#object-storage) for this run's checkpoints alone; by default `checkpoints/` in
    `run.dir`."""

    @property
    def for_good_every(self) -> int:
        """The steps between the checkpoints that no later start may prune; 0 for none."""
        return self.keep_every if self.keep else 1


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
    group: str | None = None
    """The run's group in W&B; by default `$WANDB_RUN_GROUP`."""
    tags: tuple[str, ...] = ()
    """The run's tags in W&B; by default `$WANDB_TAGS`."""
    notes: str | None = None
    """The run's notes in W&B; by default `$WANDB_NOTES`."""


@dataclass(frozen=True)
class RecipeStage:
    """Keys that change from some point of the run on. Those of earlier stages stay changed."""

    first_step: Annotated[int, Range(2)] | None = None
    after_tokens: Count | None = None
    restart_schedule: bool = False
    model: dict[str, Any] = FrozenDict()  # noqa: RUF009
    optim: dict[str, Any] = FrozenDict()  # noqa: RUF009
    parallel: dict[str, Any] = FrozenDict()  # noqa: RUF009
    data: dict[str, Any] = FrozenDict()  # noqa: RUF009
    train: dict[str, Any] = FrozenDict()  # noqa: RUF009
    eval: dict[str, Any] = FrozenDict()  # noqa: RUF009

    @property
    def changes(self) -> dict[str, Any]:
        return {section: keys for section, keys in vars(self).items() if isinstance(keys, dict) and keys}


@dataclass(frozen=True)
class EarlierPeriod:
    """The values that some keys had until a restart changed them."""

    until_step: Count
    keys: dict[str, Any]


@dataclass(frozen=True)
class HistoryConfig:
    """What lets a run's saved configuration repeat the whole run. The trainer writes it."""

    earlier: tuple[EarlierPeriod, ...] = ()
    """The values that keys had [until a restart changed them](recipes.md#repeating-a-run), oldest first."""
    checksum: Annotated[str | None, Affects.NOTHING] = None
    """Of the other keys. If you change those, the history no longer applies."""
