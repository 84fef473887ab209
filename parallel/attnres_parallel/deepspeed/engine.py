"""DeepSpeed in the place of `Executor`, `GradientReducer` and `ParamGatherer`.

It partitions, gathers, accumulates, reduces and offloads. The update is the caller's, on its float32 partitions.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from attnres_parallel.deepspeed.package import load_deepspeed
from attnres_parallel.deepspeed.partitions import find_partitions
from attnres_parallel.deepspeed.start import start_engine
from attnres_parallel.params.gradients import gradient_norm
from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.pipeline.executor import StageFunction
from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.program import Action
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.layout import ParallelConfig


class ZeroEngine:
    """Runs a rank's passes under DeepSpeed's ZeRO. All ranks call each method together."""

    def __init__(self, model: nn.Module, store: ParameterStore, config: ParallelConfig) -> None:
        self._store = store
        self._groups = store.groups
        self._stage = config.zero_stage
        self._deepspeed = load_deepspeed(store.groups.device)
        self._engine = start_engine(self._deepspeed, model, store, config)
        self.partitions = find_partitions(self._engine.optimizer, store.declared, store.groups)
        self._awaited = 0  # backward passes still to come in this step
        self._has_gradients = False
        weakref.finalize(self, _destroy, self._engine).atexit = False

    def run(self, program: Sequence[Action], stage_function: StageFunction) -> None:
        """The program of a single stage, in which a backward pass directly follows its forward pass."""
        loss = None
        for action in (action for action in program if isinstance(action, Compute)):
            with record_function(f"{action.kind.name.lower()}: stage {action.stage}, microbatch {action.microbatch}"):
                if action.kind is Pass.FORWARD:
                    if torch.is_grad_enabled():  # its documentation asks for this ahead of the forward pass
                        self._engine.set_gradient_accumulation_boundary(self._awaited == 1)
                    loss = self._engine(partial(_loss_of, stage_function, action))
                else:
                    self._backward(loss)

    @contextmanager
    def accumulating(self, microbatches: int) -> Iterator[None]:
        """After the body's backward passes, every partition's `owned_gradients` are the job's sums."""
        if self._has_gradients:  # of a step that was skipped; only its own step makes DeepSpeed drop them
            self.all_gather_params()
        for partition in self.partitions:
            partition.forget_gradients()
        self._awaited = microbatches
        yield
        self._wait_for_device()  # copies to the host, and reductions on its own streams, may be under way
        for partition in self.partitions:
            partition.collect_gradients()
        self._has_gradients = True

    def norm(self) -> float:
        return gradient_norm(self.partitions, self._groups)

    @torch.no_grad()
    def all_gather_params(self) -> None:
        """Makes the master weights those that every rank computes with."""
        if self._has_gradients:
            self._has_gradients = False
            self._engine.step()
            if self._engine.was_step_applied():  # it holds back when it finds the gradients not finite
                return
        optimizer = self._engine.optimizer
        if self._stage < 3:
            optimizer.update_lp_params()
            return
        optimizer.empty_partition_cache()  # or gathered copies would outlive the change
        for weights, partition in zip(optimizer.fp16_partitioned_groups_flat, self.partitions, strict=True):
            weights.copy_(partition.master)
        self._wait_for_device()  # it gathers on a stream of its own, which would not wait for these copies

    all_gather_params_later = all_gather_params  # it gathers by its own schedule

    def complete(self) -> None:
        """Its weights are never left incomplete."""

    def wait_for(self, module: nn.Module) -> None:
        """Its own hooks do that."""

    def parameter_shards(self) -> list[Shard]:
        """Copies of all the weights that this rank computes with: for small models."""
        shards = []
        for declared in self._store.declared:
            with self._deepspeed.zero.GatheredParameters(declared.parameter):
                shards += self._store.shards(declared, declared.parameter.detach().clone())
        return shards

    def _backward(self, loss: Tensor | None) -> None:
        self._awaited -= 1
        # Recomputation leaves a module by an exception, and stage 3 then never takes it off this list.
        entered = self._deepspeed.runtime.zero.parameter_offload.FWD_MODULE_STACK
        depth = len(entered)
        self._engine.backward(loss, scale_wrt_gas=False)
        del entered[depth:]

    def _wait_for_device(self) -> None:
        if self._groups.device.type == "cuda":
            torch.cuda.synchronize()


def _destroy(engine: Any) -> None:
    """Its hooks make cycles through C++, which would keep a finished run's memory for the rest of a sweep."""
    if dist.is_initialized():  # it needs the job, and without one no run follows
        engine.destroy()


def _loss_of(stage_function: StageFunction, compute: Compute) -> Tensor | None:
    return stage_function(compute.stage, compute.microbatch, DepthState(), lambda _: None)[1]
