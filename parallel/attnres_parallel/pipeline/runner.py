"""The `Runner` of the default engine: pipeline programs over sharded buffers."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn

from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.ops.wgrad_backlog import OverlapBudget
from attnres_parallel.params.buffer import make_buffers
from attnres_parallel.params.gather import ParamGatherer
from attnres_parallel.params.gradients import GradientReducer
from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.pipeline.check import check_programs
from attnres_parallel.pipeline.executor import Executor, StageFunction
from attnres_parallel.pipeline.orders import Pass
from attnres_parallel.pipeline.p2p import P2PCommunicator
from attnres_parallel.pipeline.plan import Plan
from attnres_parallel.pipeline.program import Action
from attnres_parallel.pipeline.rehearsal import MadeUpNeighbours


class Programs(Protocol):
    """A model's pipeline, as data."""

    plan: Plan
    message_shape: tuple[int, int]

    @property
    def overlap_budgets(self) -> Mapping[tuple[Pass, int], OverlapBudget]: ...

    def training_programs(self, microbatches: int) -> list[list[Action]]: ...

    def evaluation_programs(self, microbatches: int) -> list[list[Action]]: ...

    def rehearsal_program(self, rank: int) -> list[Action]: ...


class PipelineRunner:
    """Gives the declared parameters their memory, and runs this rank's programs on them."""

    def __init__(self, store: ParameterStore, programs: Programs, queue: WgradQueue, overlaps: bool) -> None:
        self._programs = programs
        self._queue = queue
        self._overlaps = overlaps
        self._groups = store.groups
        self.optimizer_shards = make_buffers(store)
        self._reducer = GradientReducer(self.optimizer_shards, store.groups, overlaps)
        self._weights = ParamGatherer(self.optimizer_shards, store.declared)
        self._p2p = P2PCommunicator(store.groups, programs.message_shape, store.dtype)
        tokens, _ = programs.message_shape
        self._wgrad_flops: dict[Tensor, float] = {
            declared.parameter: tokens * declared.flops for declared in store.declared
        }
        self._checked: dict[tuple[int, bool], list[Action]] = {}

    @property
    def bytes_sent(self) -> int:
        return self._p2p.bytes_sent

    def warm_up(self, stage_function: StageFunction) -> None:
        """Runs this rank's stages on noise, in place of waiting for their inputs."""
        if self._groups.pp.size() > 1:
            program = self._programs.rehearsal_program(self._groups.pp.rank())
            self._train(program, stage_function, 1, MadeUpNeighbours(self._programs.plan, self._p2p))

    def forward_backward(self, stage_function: StageFunction, microbatches: int) -> None:
        self._train(self.program(microbatches, is_training=True), stage_function, microbatches, self._p2p)

    def forward(self, stage_function: StageFunction, microbatches: int) -> None:
        self._weights.complete()
        self._run(self.program(microbatches, is_training=False), stage_function, self._p2p)

    def all_gather_params(self, may_overlap: bool = False) -> None:
        self._weights.publish()
        if not (may_overlap and self._overlaps):
            self._weights.complete()

    def wait_for(self, module: nn.Module) -> None:
        self._weights.wait_for(module)

    def parameter_shards(self) -> list[Shard]:
        self._weights.complete()
        return [shard for buffer in self.optimizer_shards for shard in buffer.parameter_shards()]

    def program(self, microbatches: int, is_training: bool) -> list[Action]:
        """Returns this rank's program, once all ranks' have been checked for deadlocks."""
        if (microbatches, is_training) not in self._checked:
            make = self._programs.training_programs if is_training else self._programs.evaluation_programs
            programs = make(microbatches)
            check_programs(self._programs.plan, programs)
            self._checked[microbatches, is_training] = programs[self._groups.pp.rank()]
        return self._checked[microbatches, is_training]

    def _train(
        self, program: list[Action], stage_function: StageFunction, microbatches: int, p2p: P2PCommunicator
    ) -> None:
        with self._reducer.accumulating(microbatches), self._queue.adding_to(self._reducer, self._wgrad_flops):
            self._run(program, stage_function, p2p)

    def _run(self, program: list[Action], stage_function: StageFunction, p2p: P2PCommunicator) -> None:
        plan, overlap_budgets = self._programs.plan, self._programs.overlap_budgets
        Executor(plan, p2p, self._queue, overlap_budgets, self._weights, self._reducer).run(program, stage_function)
