"""One rank's share of the model and optimizer, and the steps that all ranks take together."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnres_parallel.arena import make_arenas
from attnres_parallel.gradients import GradientReducer
from attnres_parallel.groups import Groups, all_reduce
from attnres_parallel.layout import Layout
from attnres_parallel.linear import WeightGradientQueue
from attnres_parallel.pipeline.check import check_programs
from attnres_parallel.pipeline.executor import Executor
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.pipeline.transport import Transport
from attnres_parallel.sharding import ParameterStore, Shard
from attnres_train.config.schema import Config
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.model.builder import Builder
from attnres_train.model.initialise import initialise
from attnres_train.model.router import Router
from attnres_train.model.stage import DecoderStage, StageOutput
from attnres_train.optim.optimizer import Optimizer
from attnres_train.pipelines import Pipeline


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    imbalance: float  # the balance loss before its weight, summed over the layers
    expert_load: tuple[float, float] | None  # the idlest and the busiest expert, against an even share
    pipeline_bytes: int


@dataclass
class _Tally:
    """This rank's sums over the microbatches of one batch."""

    scored_tokens: Tensor  # of the whole job
    loss_sum: Tensor
    imbalance: Tensor
    counts: Tensor  # [routers, experts]


class Engine:
    def __init__(self, config: Config, layout: Layout, groups: Groups) -> None:
        self.config, self.groups = config, groups
        self.dtype: torch.dtype = getattr(torch, config.train.dtype_on(groups.device.type))
        self.pipeline = Pipeline(config, layout)
        plan, rank = self.pipeline.plan, groups.pipeline.rank()

        store, weight_gradients = ParameterStore(groups, self.dtype), WeightGradientQueue()
        self.stages = nn.ModuleDict()
        for stage in plan.stages_on(rank):
            build = Builder(config.model, config.train.recompute, store, weight_gradients, stage.index)
            self.stages[str(stage.index)] = DecoderStage(
                config.residual, stage.sublayers, stage is plan.stages[-1], build
            )
        store.check_complete(self.stages)
        self.routers = [module for module in self.stages.modules() if isinstance(module, Router)]
        self.arenas = make_arenas(store)
        self.reducer = GradientReducer(self.arenas, groups)
        self.optimizer = Optimizer(self.arenas, config.optim, groups)

        training = self.pipeline.training_programs(self.pipeline.microbatches)
        evaluation = self.pipeline.evaluation_programs()
        check_programs(plan, training)
        check_programs(plan, evaluation)
        self._training, self._evaluation = training[rank], evaluation[rank]
        self._transport = Transport(groups, self.pipeline.message_shape, self.dtype)
        self._executor = Executor(plan, self._transport, weight_gradients)
        self._expert_counts = torch.empty(0)

    def initialise(self) -> None:
        for arena in self.arenas:
            initialise(arena, self.config.run.seed)
        self.optimizer.publish()

    def compute_gradients(self, batch: Batch) -> StepResult:
        """`batch` is this data-parallel rank's rows. Nothing that a checkpoint holds changes."""
        microbatches, tally = self._begin(batch)
        bytes_before = self._transport.bytes_sent
        with self.reducer.accumulating(len(microbatches)):
            self._executor.run(self._training, partial(self._run_stage, microbatches, tally))
        self._expert_counts = all_reduce(tally.counts, self.groups.stage) if self.routers else tally.counts

        sent = tally.loss_sum.new_full((), self._transport.bytes_sent - bytes_before)
        shares = [
            tally.loss_sum / tally.scored_tokens.clamp(min=1),
            tally.imbalance / self.config.train.global_batch,
        ]
        loss, imbalance, all_sent = all_reduce(torch.stack([*shares, sent]), self.groups.world).tolist()
        return StepResult(loss, self.reducer.norm(), imbalance, self._expert_load(), int(all_sent))

    def update(self, lr: float, grad_norm: float, earlier_updates: int) -> None:
        """Applies what `compute_gradients` found."""
        self.optimizer.step(lr, grad_norm, earlier_updates)
        for router, counts in zip(self.routers, self._expert_counts, strict=True):
            router.rebalance(counts)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> tuple[float, int]:
        """The job's loss sum, and its number of scored tokens."""
        microbatches, tally = self._begin(batch)
        self._executor.run(self._evaluation, partial(self._run_stage, microbatches, tally))
        return all_reduce(tally.loss_sum, self.groups.world).item(), int(tally.scored_tokens)

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of all that a checkpoint holds. After writing to them, call `optimizer.publish`."""
        routers = self.routers if with_copies or self.groups.stage.rank() == 0 else []
        biases = [
            Shard(f"buffer/{router.name}_bias", tuple(router.bias.shape), (0,), router.bias) for router in routers
        ]
        return self.optimizer.shards(with_copies) + biases

    def _begin(self, batch: Batch) -> tuple[list[Batch], _Tally]:
        device, context = self.groups.device, self.groups.context
        tokens, labels = (rows.chunk(context.size(), dim=1)[context.rank()].to(device) for rows in batch)
        size = self.config.train.micro_batch
        microbatches = [Batch(*rows) for rows in zip(tokens.split(size), labels.split(size), strict=True)]
        return microbatches, _Tally(
            scored_tokens=all_reduce((labels != UNSCORED).sum(), self.groups.split_replicas),
            loss_sum=torch.zeros((), dtype=torch.float64, device=device),
            imbalance=torch.zeros((), dtype=torch.float64, device=device),
            counts=torch.zeros(len(self.routers), self.config.model.moe.experts, dtype=torch.int64, device=device),
        )

    def _run_stage(
        self, microbatches: list[Batch], tally: _Tally, stage: int, microbatch: int, state: DepthState
    ) -> tuple[DepthState, Tensor | None]:
        """Each term is divided once, by a count over the whole job. Gradients are then only ever summed."""
        output: StageOutput = self.stages[str(stage)](state, microbatches[microbatch])
        terms = []
        for router, routing in output.routings.items():
            tally.counts[self.routers.index(router)] += routing.counts
            tally.imbalance += routing.imbalance.detach()
            terms.append(routing.imbalance * (router.config.balance_weight / self.config.train.global_batch))
        if output.loss_sum is not None:
            if self.groups.tensor.rank() == 0:
                tally.loss_sum += output.loss_sum.detach()
            terms.append(output.loss_sum / tally.scored_tokens.clamp(min=1))
        return output.state, torch.stack(terms).sum() if terms else None

    def _expert_load(self) -> tuple[float, float] | None:
        extremes = torch.full((2,), -torch.inf, device=self.groups.device)
        if self.routers:
            loads = self._expert_counts / self._expert_counts.float().mean(dim=1, keepdim=True)
            extremes = torch.stack([-loads.min(), loads.max()])
        negated_least, most = all_reduce(extremes, self.groups.pipeline, dist.ReduceOp.MAX).tolist()
        return (-negated_least, most) if most > 0 else None
