"""One rank's share of the model and optimizer, and the steps that all ranks take together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attnres_parallel.deepspeed.runner import ZeroRunner
from attnres_parallel.params.gradients import squared_gradient_norm
from attnres_parallel.params.initialise import initialise
from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.pipeline.executor import StageFunction
from attnres_parallel.pipeline.runner import PipelineRunner
from attnres_parallel.runner import Runner
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.graphs import GraphPool, Replay
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.layout import Layout
from attnres_parallel.runtime.named_values import NamedAllReduce
from attnres_train.data.batch import Batch
from attnres_train.data.loader import rows_of
from attnres_train.kernels.documents import Documents
from attnres_train.model.backend.choice import make_backend
from attnres_train.model.builder import Builder
from attnres_train.model.objective import Objective, Targets, make_targets
from attnres_train.model.sublayer import Sequences
from attnres_train.model.transformer import Transformer
from attnres_train.optim.optimizer import Optimizer
from attnres_train.schema.config import Config
from attnres_train.training.pipeline import Pipeline


@dataclass(frozen=True)
class StepResult:
    """What a batch's passes have found. All but `row_losses` is the same on every rank."""

    loss: float
    grad_norm: float
    metrics: dict[str, float]  # the objective's other terms and the hooks' figures, under the names that are logged
    pipeline_bytes: int
    flags: frozenset[str]  # that any rank has raised
    row_losses: list[float] = field(compare=False)  # this rank's share of the nats in each of its sequences


class Engine:
    """Computes a batch's gradients, applies them, and evaluates."""

    def __init__(self, config: Config, layout: Layout, groups: Groups) -> None:
        self.config = config
        self.groups = groups
        self._replicas = layout.dp
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.pipeline = Pipeline(config, layout, groups.device.type, groups.ep_within.size())

        fast_paths = config.fast_paths_on(groups.device.type)
        store = ParameterStore(groups, self.dtype)
        backend = make_backend(config.model, fast_paths, layout.overlaps)
        optim = config.optim
        scaling = optim.parametrisation
        build = Builder(config.model, config.train.recompute, store, backend, 0, fast_paths, optim.qk_clip, scaling)
        plan = self.pipeline.plan
        stages = {stage.index: stage.sublayers for stage in plan.stages_on(groups.pp.rank())}
        self.model = Transformer(config.model, config.residual, stages, plan.stages[-1].index, build)

        self.runner: Runner = (
            ZeroRunner(self.model.stages, store, layout.config)
            if layout.config.engine == "deepspeed"
            else PipelineRunner(store, self.pipeline, backend.linear.queue, layout.overlaps)
        )
        self.optimizer_shards = self.runner.optimizer_shards
        self.optimizer = Optimizer(
            self.optimizer_shards, config.optim, config.query_lr_multiplier, self.dtype, groups.device
        )
        self._sums = NamedAllReduce(groups)
        self._maxima = NamedAllReduce(groups, takes_maximum=True)
        self._has_graphs = "cuda_graphs" in fast_paths
        self._replays = self._new_replays(config.train.global_batch // layout.dp)

    def initialise(self) -> None:
        for owned in self.optimizer_shards:
            initialise(owned, self.config.run.seed)
        self.runner.all_gather_params()

    def warm_up(self, batch: Batch) -> None:
        """Lets the runner compile on the first microbatch of `batch`."""
        first = Batch(*(part[: self.config.train.micro_batch] for part in batch))
        self.model.backend.begin_passes()
        self.runner.warm_up(self.objective(first, is_training=True))

    def compute_gradients(self, batch: Batch, flags: Callable[[], Mapping[str, bool]] = dict) -> StepResult:
        """`batch` is this data-parallel rank's rows. Nothing that a checkpoint holds changes.

        `flags` is asked after the passes. They travel with the step's sums, so they cost no collective of their own.
        """
        if len(batch.tokens) != self._replays.rows:
            self._replays = self._new_replays(len(batch.tokens))
        bytes_before = self.runner.bytes_sent
        run_passes = partial(self._run_passes, self._sequences(batch))
        objective = self._replays.passes(run_passes, *self._targets(batch, is_training=True))

        shares: dict[str, Mapping[str, Tensor | float]] = {
            "head": objective.head_terms(),
            "added": objective.added_terms(),
            "flag": flags(),
            "step": {
                "bytes": self.runner.bytes_sent - bytes_before,
                "squared norm": squared_gradient_norm(self.optimizer_shards, self.groups.device),
            },
        }
        sums = self._sum_over_ranks(shares)
        extremes = self._extremes(self.model.reduce())
        for name in sums["added"]:
            is_ours = name in sums["head"] or name in extremes
            require(not is_ours, f"add_loss cannot use the name {name}, which is one of our metrics. Choose another.")
        loss = sums["head"].pop("loss")
        return StepResult(
            loss=loss,
            metrics=sums["head"] | sums["added"] | extremes,
            grad_norm=math.sqrt(sums["step"]["squared norm"]),
            pipeline_bytes=int(sums["step"]["bytes"]),
            flags=frozenset(name for name, ranks in sums["flag"].items() if ranks),
            row_losses=objective.nats.tolist(),
        )

    def update(self, lr: float, grad_norm: float, earlier_updates: int) -> None:
        """Applies what `compute_gradients` found."""
        self._replays.update(self._run_update, self.optimizer.step_numbers(lr, grad_norm, earlier_updates))
        self.runner.all_gather_params(may_overlap=True)
        self.model.backend.update()

    def evaluate(self, batch: Batch, is_packed: bool = False) -> tuple[float, int]:
        """Returns the job's loss sum, and its number of scored tokens. With `is_packed`, documents are kept apart."""
        targets = self._targets(batch, is_training=False)
        sequences = self._sequences(batch, is_packed)
        objective = Objective(self.model, targets, sequences, self.runner.wait_for, is_training=False)
        self.run_forward(objective, len(sequences))
        return all_reduce(objective.nats.sum(), self.groups.world).item(), int(targets.scored)

    @torch.no_grad()
    def run_forward(self, stage_function: StageFunction, microbatches: int) -> None:
        self.model.backend.begin_passes()
        self.runner.forward(stage_function, microbatches)

    def objective(self, batch: Batch, is_training: bool = False) -> Objective:
        targets = self._targets(batch, is_training)
        return Objective(self.model, targets, self._sequences(batch), self.runner.wait_for, is_training)

    def own_rows(self, whole: Batch) -> Batch:
        """Returns this data-parallel rank's part of a global batch."""
        rows = self.rows(len(whole.tokens))
        return Batch(*(part[rows.start : rows.stop] for part in whole))

    def rows(self, global_batch: int) -> range:
        return rows_of(self.groups.data_rank, self._replicas, global_batch)

    def shards(self, with_copies: bool) -> list[Shard]:
        """Returns views of all that a checkpoint holds. After writing to them, call `runner.all_gather_params`."""
        replicated = self.model.buffer_shards() if with_copies or self.groups.tp_cp_dp.rank() == 0 else []
        return self.optimizer.shards(with_copies) + replicated

    def _targets(self, batch: Batch, is_training: bool) -> Targets:
        starts = batch.starts if self.config.data.separate_documents else None
        return make_targets(self.model, batch.tokens, batch.labels, starts, is_training)

    def _sequences(self, batch: Batch, is_packed: bool = False) -> list[Sequences]:
        size = self.config.train.micro_batch
        is_separate = self.config.data.separate_documents or is_packed
        return [
            Sequences(size, Documents.starting_at(starts, self.groups.device) if is_separate else None)
            for starts in batch.starts.split(size)
        ]

    def _new_replays(self, rows: int) -> "_Replays":
        pool = GraphPool(self.groups.device) if self._has_graphs else None
        return _Replays(rows, Replay(pool), Replay(pool))

    def _run_passes(self, sequences: list[Sequences], *targets: Tensor) -> Objective:
        objective = Objective(self.model, Targets(*targets), sequences, self.runner.wait_for, is_training=True)
        self.model.backend.begin_passes()
        self.model.begin_step()
        self.runner.forward_backward(objective, len(sequences))
        return objective

    def _run_update(self, numbers: Tensor) -> None:
        self.optimizer.step(numbers)
        self.model.after_update(self.optimizer.scale_rows)

    def _sum_over_ranks(self, shares: Mapping[str, Mapping[str, Tensor | float]]) -> dict[str, dict[str, float]]:
        """Sums several kinds of named numbers in one collective."""
        named = {f"{kind} {name}": share for kind in shares for name, share in shares[kind].items()}
        sums: dict[str, dict[str, float]] = {kind: {} for kind in shares}
        for key, total in self._sums(named).items():
            kind, _, name = key.partition(" ")
            sums[kind][name] = total
        return sums

    def _extremes(self, figures: Mapping[str, Tensor]) -> dict[str, float]:
        """Returns the largest of any rank, or the smallest if the name ends in `_min`."""
        maxima = self._maxima({name: -value if name.endswith("_min") else value for name, value in figures.items()})
        return {name: -value if name.endswith("_min") else value for name, value in maxima.items()}


@dataclass(frozen=True)
class _Replays:
    """A step's CUDA graphs. They serve one size of batch, so a ramp records them anew."""

    rows: int
    passes: Replay[Objective]
    update: Replay[None]
