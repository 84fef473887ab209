"""One rank's share of the model and optimizer, and the steps that all ranks take together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from attnres_parallel.deepspeed.engine import ZeroEngine
from attnres_parallel.params.buffer import make_buffers
from attnres_parallel.params.gather import ParamGatherer
from attnres_parallel.params.gradients import GradientReducer
from attnres_parallel.params.initialise import initialise
from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.params.sharding import ParameterStore, Shard, ShardedParameter
from attnres_parallel.pipeline.check import check_programs
from attnres_parallel.pipeline.executor import Executor, OnProgress, StageFunction
from attnres_parallel.pipeline.p2p import P2PCommunicator
from attnres_parallel.pipeline.program import Action
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.graphs import GraphPool, Replay
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.layout import Layout
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.loader import rows_of
from attnres_train.kernels.documents import Documents
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.backend.choice import make_backend
from attnres_train.model.builder import Builder
from attnres_train.model.moe.router import Router, Routing, sequence_aux_loss
from attnres_train.model.mtp.module import ahead
from attnres_train.model.stage import DecoderStage, Microbatch, StageHooks, StageOutput
from attnres_train.model.sublayer import AuxOutputs, Sequences
from attnres_train.optim.optimizer import Optimizer
from attnres_train.schema.config import Config
from attnres_train.training.pipeline import Pipeline
from attnres_train.training.stats import StepStats


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    aux_loss: float  # the balance loss before its weight, summed over the layers
    expert_load: tuple[float, float] | None  # the idlest and the busiest expert, against an even share
    largest_logit: float | None  # of attention; measured only for QK-clip
    pipeline_bytes: int
    z_loss: float = 0  # of the head, before its weight
    router_z_loss: float = 0  # likewise, and summed over the layers
    mtp_loss: float = 0  # the mean over the further depths
    flags: frozenset[str] = frozenset()  # that any rank has raised


class Engine:
    """Builds this rank's stages and optimizer, computes a batch's gradients, and applies them."""

    def __init__(self, config: Config, layout: Layout, groups: Groups) -> None:
        self.config = config
        self.groups = groups
        self._replicas = layout.dp
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.pipeline = Pipeline(config, layout, groups.device.type, groups.ep_within.size())
        plan = self.pipeline.plan
        rank = groups.pp.rank()

        fast_paths = config.fast_paths_on(groups.device.type)
        store = ParameterStore(groups, self.dtype)
        self.backend = make_backend(config.model, fast_paths)
        self.stages = nn.ModuleDict()
        for stage in plan.stages_on(rank):
            build = Builder(config.model, config.train.recompute, store, self.backend, stage.index, fast_paths)
            self.stages[str(stage.index)] = DecoderStage(
                config.residual, stage.sublayers, stage is plan.stages[-1], build
            )
        store.check_complete(self.stages)
        self.backend.adopt(store)
        self.routers = [module for module in self.stages.modules() if isinstance(module, Router)]
        self._attentions = [module for module in self.stages.modules() if isinstance(module, SoftmaxAttention)]

        self._programs: dict[int, tuple[list[Action], list[Action]]] = {}
        self._programs_for(self.pipeline.microbatches)
        self._p2p = P2PCommunicator(groups, self.pipeline.message_shape, self.dtype)
        self.stats: StepStats  # of the last `compute_gradients`
        self.row_losses: list[float] = []  # this rank's share of the nats in each of its sequences, likewise

        self.optimizer_shards: Sequence[OptimizerShard]
        self.reducer: GradientReducer | ZeroEngine
        self.weights: ParamGatherer | ZeroEngine
        self._executor: Executor | ZeroEngine
        if layout.config.engine == "deepspeed":
            self.reducer = self.weights = self._executor = zero = ZeroEngine(self.stages, store, layout.config)
            self.optimizer_shards = zero.partitions
        else:
            self.optimizer_shards = buffers = make_buffers(store)
            self.reducer = GradientReducer(buffers, groups, layout.overlaps)
            self.weights = ParamGatherer(buffers, store.declared)
            queue = self.backend.linear.queue
            self.backend.linear.collectives.overlaps = layout.overlaps
            queue.buffers = self.reducer
            queue.work = {each.parameter: self._work(each) for each in store.declared}
            self._executor = Executor(plan, self._p2p, queue, self.pipeline.covers, self.weights, self.reducer)
        self.optimizer = Optimizer(
            self.optimizer_shards, config.optim, config.residual.query_lr_multiplier, self.dtype, groups.device
        )

        self._has_graphs = "cuda_graphs" in fast_paths
        self._replay_steps_of(config.train.global_batch // layout.dp)

    def initialise(self) -> None:
        for owned in self.optimizer_shards:
            initialise(owned, self.config.run.seed)
        self.weights.all_gather_params()

    def warm_up(self, batch: Batch) -> None:
        """Runs each of this rank's stages on the first microbatch of `batch`, without waiting for its neighbours.

        A pipeline's ranks then compile their kernels at the same time, and not each when its first input comes.
        """
        if self.groups.pp.size() == 1 or not isinstance(self._executor, Executor):
            return
        first = Batch(*(part[: self.config.train.micro_batch] for part in batch))
        microbatches = self._microbatches(self._sequences(first), *self._training_inputs(first)[:3])
        wants_logits = self.config.optim.qk_clip is not None
        self.backend.begin_passes()
        with self.reducer.accumulating(1):
            self._executor.rehearse(
                self.pipeline.rehearsal_program(self.groups.pp.rank()),
                partial(self._run_stage, microbatches, self.new_stats(microbatches), wants_logits),
            )

    def compute_gradients(self, batch: Batch, flags: Callable[[], Mapping[str, bool]] = dict) -> StepResult:
        """`batch` is this data-parallel rank's rows. Nothing that a checkpoint holds changes.

        `flags` is asked after the passes, and gives the same names on every rank. They travel with the step's sums.
        """
        if len(batch.tokens) != self._replayed_rows:
            self._replay_steps_of(len(batch.tokens))
        tokens, labels, scales, scored = self._training_inputs(batch)
        bytes_before = self._p2p.bytes_sent
        passes = partial(self._run_passes, self._sequences(batch))
        stats = self.stats = self._replay_passes(passes, tokens, labels, scales)

        losses, squares = stats.loss_sums.sum((0, 3)) / scored
        shares = {
            "loss": losses[0],
            "aux_loss": stats.aux_loss,
            "z_loss": squares[0],
            "router_z_loss": stats.router_z_loss,
            "mtp_loss": losses[1:].sum() / max(1, self.config.model.mtp_layers),
        }
        own_flags = flags()
        counts = losses.new_tensor([self._p2p.bytes_sent - bytes_before, *own_flags.values()])
        summed = all_reduce(torch.cat([torch.stack(list(shares.values())), counts]), self.groups.world)
        numbers = iter(torch.cat([summed, stats.loss_sums[:, 0, 0].flatten()]).tolist())
        sums = {name: next(numbers) for name in shares}
        pipeline_bytes = int(next(numbers))
        raised = frozenset([name for name in own_flags if next(numbers)])
        self.row_losses = list(numbers)
        return StepResult(
            **sums,
            expert_load=stats.reduce_expert_counts(),
            largest_logit=stats.reduce_logits() if self.config.optim.qk_clip else None,
            grad_norm=self.reducer.norm(),
            pipeline_bytes=pipeline_bytes,
            flags=raised,
        )

    def update(self, lr: float, grad_norm: float, earlier_updates: int) -> None:
        """Applies what `compute_gradients` found."""
        numbers = self.optimizer.step_numbers(lr, grad_norm, earlier_updates)
        self._replay_update(self._run_update, numbers, self.stats.counts, self.stats.logits)
        if self.config.parallel.overlap:
            self.weights.all_gather_params_later()
        else:
            self.weights.all_gather_params()
        self.backend.update()

    def evaluate(self, batch: Batch, is_packed: bool = False) -> tuple[float, int]:
        """The job's loss sum, and its number of scored tokens. Packed documents are kept apart in any stage."""
        microbatches = self._microbatches(self._sequences(batch, is_packed), *self._own_positions(batch, 0))
        stats = self.new_stats(microbatches)
        tokens = self._scored_tokens(torch.cat([microbatch.labels for microbatch in microbatches]))
        self.run_forward(partial(self._run_stage, microbatches, stats, False), len(microbatches))
        return all_reduce(stats.loss_sums[:, 0].sum(), self.groups.world).item(), int(tokens)

    @torch.no_grad()
    def run_forward(self, stage_function: StageFunction, microbatches: int) -> None:
        self.weights.complete()
        self.backend.begin_passes()
        self._executor.run(self._programs_for(microbatches)[1], stage_function)

    def stage(self, index: int) -> DecoderStage:
        return cast(DecoderStage, self.stages[str(index)])

    def new_stats(self, microbatches: list[Microbatch]) -> StepStats:
        return StepStats(self.config, self.groups, self.routers, self._attentions, microbatches)

    def own_rows(self, whole: Batch) -> Batch:
        """This data-parallel rank's part of a global batch."""
        rows = self.rows(len(whole.tokens))
        return Batch(*(part[rows.start : rows.stop] for part in whole))

    def rows(self, global_batch: int) -> range:
        return rows_of(self.groups.data_rank, self._replicas, global_batch)

    def split(self, batch: Batch) -> list[Microbatch]:
        return self._microbatches(self._sequences(batch), *self._own_positions(batch, 0))

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of all that a checkpoint holds. After writing to them, call `weights.all_gather_params`."""
        biases = [each.bias_shard() for each in self.routers]
        replicated = biases + self.backend.shards() if with_copies or self.groups.tp_cp_dp.rank() == 0 else []
        return self.optimizer.shards(with_copies) + replicated

    def _work(self, weight: ShardedParameter) -> float:
        """The FLOPs of its gradient for a microbatch, with even routing."""
        rows: float = self.pipeline.message_shape[0]
        if weight.parameter.ndim == 3:
            rows *= self.config.model.moe.top_k / len(weight.parameter)
        elif weight.parts[0].split_axis is not None:
            rows *= self.groups.tp.size()
        return 2 * rows * weight.parameter.numel()

    def _programs_for(self, microbatches: int) -> tuple[list[Action], list[Action]]:
        """This rank's, for training and for evaluation."""
        if microbatches not in self._programs:
            training = self.pipeline.training_programs(microbatches)
            evaluation = self.pipeline.evaluation_programs(microbatches)
            check_programs(self.pipeline.plan, training)
            check_programs(self.pipeline.plan, evaluation)
            self._programs[microbatches] = training[self.groups.pp.rank()], evaluation[self.groups.pp.rank()]
        return self._programs[microbatches]

    def _replay_steps_of(self, rows: int) -> None:
        """Graphs serve one size of batch, so a ramp records them anew."""
        pool = GraphPool(self.groups.device) if self._has_graphs else None
        self._replayed_rows = rows
        self._replay_passes: Replay[StepStats] = Replay(pool)
        self._replay_update: Replay[None] = Replay(pool)

    def _training_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tokens and labels, and for each depth the scale of its loss and the job's scored tokens."""
        model = self.config.model
        tokens, labels = self._own_positions(batch, model.mtp_layers)
        scored = self._scored_tokens(labels).clamp(min=1)
        scales = scored.reciprocal()
        if model.mtp_layers:
            scales[1:] *= model.mtp_weight / model.mtp_layers
        return tokens, labels, scales, scored

    def _own_positions(self, batch: Batch, depths: int) -> tuple[Tensor, Tensor]:
        """This context-parallel rank's tokens and labels, on the device, as a `Microbatch` has them."""
        tokens = ahead(batch.tokens, depths, 0)
        labels = ahead(batch.labels, depths, UNSCORED)
        if depths and self.config.data.separate_documents:
            documents = ahead(batch.starts.cumsum(1), depths, 0)
            labels = labels.where(documents == documents[:, :1], UNSCORED)
        context = self.groups.cp
        tokens, labels = (rows.chunk(context.size(), dim=2)[context.rank()] for rows in (tokens, labels))
        return tokens.to(self.groups.device), labels.to(self.groups.device)

    def _sequences(self, batch: Batch, is_packed: bool = False) -> list[Sequences]:
        size, separate = self.config.train.micro_batch, self.config.data.separate_documents or is_packed
        return [
            Sequences(size, Documents.starting_at(starts, self.groups.device) if separate else None)
            for starts in batch.starts.split(size)
        ]

    def _microbatches(
        self, sequences: list[Sequences], tokens: Tensor, labels: Tensor, loss_scales: Tensor | None = None
    ) -> list[Microbatch]:
        size = self.config.train.micro_batch
        parts = zip(tokens.split(size), labels.split(size), sequences, strict=True)
        return [Microbatch(*part, loss_scales) for part in parts]

    def _scored_tokens(self, labels: Tensor) -> Tensor:
        """At each depth."""
        return all_reduce((labels != UNSCORED).sum((0, 2)), self.groups.dp_cp)

    def _run_passes(self, sequences: list[Sequences], tokens: Tensor, labels: Tensor, loss_scales: Tensor) -> StepStats:
        """A step's forward and backward passes, with the reduction of their gradients."""
        microbatches = self._microbatches(sequences, tokens, labels, loss_scales)
        stats = self.new_stats(microbatches)
        training, _ = self._programs_for(len(microbatches))
        wants_logits = self.config.optim.qk_clip is not None
        self.backend.begin_passes()
        with self.reducer.accumulating(len(microbatches)):
            self._executor.run(training, partial(self._run_stage, microbatches, stats, wants_logits))
        return stats

    def _run_update(self, numbers: Tensor, expert_counts: Tensor, largest_logits: Tensor) -> None:
        self.optimizer.step(numbers)
        if limit := self.config.optim.qk_clip:
            scales: dict[str, Tensor] = {}
            for attention, logits in zip(self._attentions, largest_logits, strict=True):
                scales |= attention.row_scales(limit / logits.clamp(min=limit))
            self.optimizer.scale_rows(scales)
        for router, counts in zip(self.routers, expert_counts, strict=True):
            router.rebalance(counts)

    def _run_stage(
        self,
        microbatches: list[Microbatch],
        stats: StepStats,
        wants_logits: bool,
        stage: int,
        microbatch: int,
        state: DepthState,
        progress: OnProgress,
    ) -> tuple[DepthState, Tensor | None]:
        """Each term is divided once, by a count over the whole job. Gradients are then only ever summed."""
        batch = microbatches[microbatch]
        aux = AuxOutputs(wants_logits)
        output: StageOutput = self.stage(stage)(state, batch, aux, StageHooks(self.weights.wait_for, progress))
        stats.add(aux)
        stats.add_losses(microbatch, output.losses)
        if batch.loss_scales is None:
            return output.state, None
        terms = [output.losses.objective * batch.loss_scales[0]] if output.losses else []
        if routings := list(aux.routings.values()):
            terms += self._router_terms(routings, stats, len(microbatches) * len(batch.tokens) * self._replicas)
        return output.state, sum(terms[1:], terms[0]) if terms else None

    def _router_terms(self, routings: list[Routing], stats: StepStats, global_batch: int) -> Iterator[Tensor]:
        moe = self.config.model.moe
        length = self.config.train.seq_len
        balance_loss = sequence_aux_loss(routings, moe.top_k, length, self.groups.tp_cp)
        stats.aux_loss.add_(balance_loss.detach(), alpha=1 / global_batch)
        yield balance_loss * (moe.balance_weight / global_batch)
        if squares := [routing.z_loss for routing in routings if routing.z_loss is not None]:
            z_loss = torch.stack(squares).sum() / (global_batch * length)
            stats.router_z_loss.add_(z_loss.detach())
            yield z_loss * moe.z_loss
