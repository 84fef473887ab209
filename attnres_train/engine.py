"""One rank's share of the model and optimizer, and the steps that all ranks take together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from attnres_parallel.arena import make_arenas
from attnres_parallel.gradients import GradientReducer
from attnres_parallel.graphs import GraphPool, Replay
from attnres_parallel.groups import Groups, all_reduce
from attnres_parallel.holding import Holding
from attnres_parallel.layout import Layout
from attnres_parallel.pipeline.check import check_programs
from attnres_parallel.pipeline.executor import Executor, Progress, StageFunction
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.pipeline.transport import Transport
from attnres_parallel.sharding import Declared, ParameterStore, Shard
from attnres_parallel.weights import WeightGatherer
from attnres_parallel.zero.engine import Zero
from attnres_train.backend.choice import make_backend
from attnres_train.config.schema import Config
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.loader import rows_of
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.builder import Builder
from attnres_train.model.initialise import initialise
from attnres_train.model.router import Router, imbalance
from attnres_train.model.stage import Cues, DecoderStage, Microbatch, StageOutput
from attnres_train.model.sublayer import Documents, Notes, Sequences
from attnres_train.model.tally import Tally
from attnres_train.optim.optimizer import Optimizer
from attnres_train.pipelines import Pipeline


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    imbalance: float  # the balance loss before its weight, summed over the layers
    expert_load: tuple[float, float] | None  # the idlest and the busiest expert, against an even share
    largest_logit: float | None  # of attention; measured only for QK-clip
    pipeline_bytes: int


class Engine:
    def __init__(self, config: Config, layout: Layout, groups: Groups) -> None:
        self.config, self.groups = config, groups
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.pipeline = Pipeline(config, layout, groups.device.type, groups.expert_within.size())
        plan, rank = self.pipeline.plan, groups.pipeline.rank()

        fast_paths = config.fast_paths_on(groups.device.type)
        store = ParameterStore(groups, self.dtype)
        self.backend = make_backend(config, fast_paths)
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

        training = self.pipeline.training_programs(self.pipeline.microbatches)
        evaluation = self.pipeline.evaluation_programs()
        check_programs(plan, training)
        check_programs(plan, evaluation)
        self._training, self._evaluation = training[rank], evaluation[rank]
        self._transport = Transport(groups, self.pipeline.message_shape, self.dtype)
        self._tally = self.new_tally()

        self.arenas: Sequence[Holding]
        self.reducer: GradientReducer | Zero
        self.weights: WeightGatherer | Zero
        self._executor: Executor | Zero
        if layout.config.engine == "deepspeed":
            self.reducer = self.weights = self._executor = zero = Zero(self.stages, store, layout.config)
            self.arenas = zero.partitions
        else:
            self.arenas = arenas = make_arenas(store)
            self.reducer = GradientReducer(arenas, groups, layout.overlaps)
            self.weights = WeightGatherer(arenas, store.declared)
            queue, self.backend.linear.exchanges.overlaps = self.backend.linear.queue, layout.overlaps
            queue.buffers, queue.work = self.reducer, {each.parameter: self._work(each) for each in store.declared}
            self._executor = Executor(plan, self._transport, queue, self.pipeline.covers, self.weights, self.reducer)
        self.optimizer = Optimizer(self.arenas, self.weights.publish, config, self.dtype, groups.device)

        pool = GraphPool(groups.device) if "cuda_graphs" in fast_paths else None
        self._replay_passes: Replay[Tally] = Replay(pool)
        self._replay_update: Replay[None] = Replay(pool)

    def initialise(self) -> None:
        for arena in self.arenas:
            initialise(arena, self.config.run.seed)
        self.optimizer.publish()

    def compute_gradients(self, batch: Batch) -> StepResult:
        """`batch` is this data-parallel rank's rows. Nothing that a checkpoint holds changes."""
        tokens, labels = self._own_positions(batch)
        scored_tokens = self._scored_tokens(labels).clamp(min=1)
        bytes_before = self._transport.bytes_sent
        passes = partial(self._run_passes, self._sequences(batch))
        tally = self._tally = self._replay_passes(passes, tokens, labels, scored_tokens.reciprocal())

        sent = tally.loss_sum.new_full((), self._transport.bytes_sent - bytes_before)
        shares = torch.stack([tally.loss_sum / scored_tokens, tally.imbalance, sent])
        loss, imbalance, all_sent = all_reduce(shares, self.groups.world).tolist()
        load, logit = tally.reduce_expert_counts(), tally.reduce_logits() if self.config.optim.qk_clip else None
        return StepResult(loss, self.reducer.norm(), imbalance, load, logit, int(all_sent))

    def update(self, lr: float, grad_norm: float, earlier_updates: int) -> None:
        """Applies what `compute_gradients` found."""
        numbers = self.optimizer.step_numbers(lr, grad_norm, earlier_updates)
        self._replay_update(self._run_update, numbers, self._tally.counts, self._tally.logits)
        if self.config.parallel.overlap:
            self.weights.publish_later()
        else:
            self.weights.publish()
        self.backend.update()

    def evaluate(self, batch: Batch) -> tuple[float, int]:
        """The job's loss sum, and its number of scored tokens."""
        microbatches, tally = self.split(batch), self.new_tally()
        tokens = self._scored_tokens(torch.cat([microbatch.labels for microbatch in microbatches]))
        self.run_forward(partial(self._run_stage, microbatches, tally, False))
        return all_reduce(tally.loss_sum, self.groups.world).item(), int(tokens)

    @torch.no_grad()
    def run_forward(self, stage_function: StageFunction) -> None:
        self.weights.complete()
        self.backend.begin_passes()
        self._executor.run(self._evaluation, stage_function)

    def stage(self, index: int) -> DecoderStage:
        return cast(DecoderStage, self.stages[str(index)])

    def new_tally(self) -> Tally:
        return Tally(self.config, self.groups, self.routers, self._attentions)

    def own_rows(self, whole: Batch) -> Batch:
        """This data-parallel rank's part of a global batch."""
        groups = self.groups
        rows = rows_of(groups.data_rank, groups.stage.size() // groups.sequence.size(), len(whole.tokens))
        return Batch(*(part[rows.start : rows.stop] for part in whole))

    def split(self, batch: Batch) -> list[Microbatch]:
        return self._microbatches(self._sequences(batch), *self._own_positions(batch))

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of all that a checkpoint holds. After writing to them, call `optimizer.publish`."""
        biases = [Shard(f"buffer/{each.name}_bias", tuple(each.bias.shape), (0,), each.bias) for each in self.routers]
        replicated = biases + self.backend.shards() if with_copies or self.groups.stage.rank() == 0 else []
        return self.optimizer.shards(with_copies) + replicated

    def _work(self, weight: Declared) -> float:
        """The FLOPs of its gradient for a microbatch, with even routing."""
        rows: float = self.pipeline.message_shape[0]
        if weight.parameter.ndim == 3:
            rows *= self.config.model.moe.top_k / len(weight.parameter)
        elif weight.parts[0].split_axis is not None:
            rows *= self.groups.tensor.size()
        return 2 * rows * weight.parameter.numel()

    def _own_positions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """This context-parallel rank's tokens and labels, on the device."""
        context = self.groups.context
        tokens, labels = (rows.chunk(context.size(), dim=1)[context.rank()] for rows in batch[:2])
        return tokens.to(self.groups.device), labels.to(self.groups.device)

    def _sequences(self, batch: Batch) -> list[Sequences]:
        size, separate = self.config.train.micro_batch, self.config.data.separate_documents
        return [
            Sequences(size, Documents.starting_at(starts, self.groups.device) if separate else None)
            for starts in batch.starts.split(size)
        ]

    def _microbatches(
        self, sequences: list[Sequences], tokens: Tensor, labels: Tensor, loss_scale: Tensor | None = None
    ) -> list[Microbatch]:
        size = self.config.train.micro_batch
        parts = zip(tokens.split(size), labels.split(size), sequences, strict=True)
        return [Microbatch(*part, loss_scale) for part in parts]

    def _scored_tokens(self, labels: Tensor) -> Tensor:
        return all_reduce((labels != UNSCORED).sum(), self.groups.split_replicas)

    def _run_passes(self, sequences: list[Sequences], tokens: Tensor, labels: Tensor, loss_scale: Tensor) -> Tally:
        """A step's forward and backward passes, with the reduction of their gradients."""
        microbatches, tally = self._microbatches(sequences, tokens, labels, loss_scale), self.new_tally()
        wants_logits = self.config.optim.qk_clip is not None
        self.backend.begin_passes()
        with self.reducer.accumulating(len(microbatches)):
            self._executor.run(self._training, partial(self._run_stage, microbatches, tally, wants_logits))
        return tally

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
        tally: Tally,
        wants_logits: bool,
        stage: int,
        microbatch: int,
        state: DepthState,
        progress: Progress,
    ) -> tuple[DepthState, Tensor | None]:
        """Each term is divided once, by a count over the whole job. Gradients are then only ever summed."""
        batch, notes, train = microbatches[microbatch], Notes(wants_logits), self.config.train
        output: StageOutput = self.stage(stage)(state, batch, notes, Cues(self.weights.wait_for, progress))
        if batch.loss_scale is None:
            tally.add(notes, output.loss_sum)
            return output.state, None
        routings, moe = list(notes.routings.values()), self.config.model.moe
        balance_loss = imbalance(routings, moe.top_k, train.seq_len, self.groups.sequence) if routings else None
        tally.add(notes, output.loss_sum, balance_loss)
        terms = [] if output.loss_sum is None else [output.loss_sum * batch.loss_scale]
        if balance_loss is not None:
            terms.append(balance_loss * (moe.balance_weight / train.global_batch))
        return output.state, sum(terms[1:], terms[0]) if terms else None
