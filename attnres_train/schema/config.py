"""The whole configuration, and the rules that span its sections. Nothing here imports torch."""

from dataclasses import dataclass, replace
from typing import Annotated

from omegaconf import OmegaConf

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.layout import Layout, ParallelConfig
from attnres_train.config.secrets import escaped
from attnres_train.config.traits import Affects, History, MayChange, OfKeys
from attnres_train.config.typed import FrozenDict, Target, as_plain
from attnres_train.data.config import DataConfig
from attnres_train.kernels.fast_paths import DEFAULT_FAST_PATHS, FastPath, FastPaths
from attnres_train.kernels.limits import FP8_ALIGNMENT
from attnres_train.model.config import ModelConfig
from attnres_train.optim.config import OptimConfig
from attnres_train.query_rate import default_query_multiplier
from attnres_train.residual.config import ResidualConfig
from attnres_train.schema.sections import (
    CheckpointConfig,
    DiagnosticsConfig,
    EvalConfig,
    HistoryConfig,
    LogConfig,
    ProfileConfig,
    RecipeStage,
    RunConfig,
    TrainConfig,
    WandbConfig,
)

MOST_MICROBATCHES = 2**14
MOST_SKIPPED = 10**8


@dataclass(frozen=True)
class Config:
    """Everything that defines a run, checked and frozen."""

    model: Annotated[ModelConfig, Affects.FUNCTION, MayChange.NEVER]
    residual: Annotated[ResidualConfig, Affects.FUNCTION, MayChange.NEVER]
    optim: Annotated[OptimConfig, MayChange.ANY_TIME]
    parallel: Annotated[
        ParallelConfig, Affects.NOTHING, MayChange.ANY_TIME, OfKeys(("engine", "zero", "offload"), MayChange.ON_RESUME)
    ]
    data: DataConfig
    train: TrainConfig
    run: Annotated[RunConfig, Affects.NOTHING]
    log: Annotated[LogConfig, Affects.NOTHING]
    eval: Annotated[EvalConfig, Affects.NOTHING, MayChange.ANY_TIME]
    diagnostics: Annotated[DiagnosticsConfig, Affects.NOTHING]
    profile: Annotated[ProfileConfig, Affects.NOTHING]
    checkpoint: Annotated[CheckpointConfig, Affects.NOTHING, History.TIMELESS]
    wandb: Annotated[WandbConfig, Affects.NOTHING]
    history: Annotated[HistoryConfig, History.TIMELESS]
    stages: dict[str, RecipeStage] = FrozenDict()  # noqa: RUF009
    """Later [stages of the recipe](recipes.md#stages), in order. Each has `after_tokens` or `first_step`, may have
    `restart_schedule`, and has the keys that change."""
    callbacks: Annotated[dict[str, Target], Affects.NOTHING] = FrozenDict()  # noqa: RUF009
    """Your own [callbacks](api.md#a-callback), which run in this order after each step."""

    def __post_init__(self) -> None:
        model = self.model
        heads = self.residual.heads
        require(
            model.hidden % heads == 0,
            f"residual.heads={heads} must divide model.hidden={model.hidden}. Choose a divisor of it.",
        )
        if self.optim.qk_clip:
            for spec in model.specs:
                spec.check_qk_clip(self.optim.qk_clip)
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
        require(
            sum(last - first + 1 for first, last in self.data.skip_steps) * self.train.global_batch <= MOST_SKIPPED,
            f"data.skip_steps leaves out over {MOST_SKIPPED:,} samples. Give a shorter window.",
        )
        for path, obstacle in self._obstacles().items():
            require(
                path not in (self.train.fast_paths or ()),
                f"train.fast_paths has {path}, which does not work with {obstacle}. Leave out one of them.",
            )

    @property
    def query_lr_multiplier(self) -> float:
        """`residual.query_lr_multiplier`, or its default at this `optim.lr`."""
        given = self.residual.query_lr_multiplier
        return default_query_multiplier(self.optim.lr) if given is None else given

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
            ("fused_experts", model.situ, "model.activation=situ, since its kernels compute SwiGLU"),
        ]
        return {path: obstacle for path, is_present, obstacle in obstacles if is_present}

    def on_torch(self) -> "Config":
        """The same model without Transformer Engine, FP8 and DeepSpeed, which only training uses."""
        parallel = replace(self.parallel, engine="megatron", zero=None, offload="none")
        return replace(self, model=replace(self.model, backend="torch", fp8=None), parallel=parallel)

    def layout(self, world: int) -> Layout:
        """The layout on `world` ranks, once the model and the batch are known to fit it."""
        layout = Layout(self.parallel, world)
        train = self.train
        parallel = self.parallel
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
            train.global_batch // multiple <= MOST_MICROBATCHES,
            f"train.global_batch={train.global_batch} gives each rank {train.global_batch // multiple} microbatches a "
            f"step, over the limit of {MOST_MICROBATCHES}. It counts sequences, not tokens. Lower it.",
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


def to_yaml(config: Config) -> str:
    """Returns text that loads back to the same configuration. Secrets appear as their `${oc.env:NAME}`."""
    return OmegaConf.to_yaml(escaped(as_plain(config)))
