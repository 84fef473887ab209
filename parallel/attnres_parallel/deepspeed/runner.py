"""The `Runner` of `parallel.engine=deepspeed`.

It partitions, gathers, accumulates, reduces and offloads. The update is the caller's, on its float32 partitions.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from attnres_parallel.deepspeed.package import load_deepspeed
from attnres_parallel.deepspeed.partitions import find_partitions
from attnres_parallel.deepspeed.start import start_engine
from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.pipeline.executor import StageFunction
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.layout import ParallelConfig


class ZeroRunner:
    """Runs a rank's passes under DeepSpeed's ZeRO. The whole model is one stage."""

    bytes_sent = 0

    def __init__(self, model: nn.Module, store: ParameterStore, config: ParallelConfig) -> None:
        self._store = store
        self._groups = store.groups
        self._stage = config.zero_stage
        self._deepspeed = load_deepspeed(store.groups.device)
        self._engine = start_engine(self._deepspeed, model, store, config)
        self.optimizer_shards = find_partitions(self._engine.optimizer, store.declared, store.groups)
        self._has_gradients = False
        weakref.finalize(self, _destroy, self._engine).atexit = False

    def warm_up(self, stage_function: StageFunction) -> None:
        """Its ranks compile together in the first step anyway."""

    def forward_backward(self, stage_function: StageFunction, microbatches: int) -> None:
        if self._has_gradients:  # of a step that was skipped; only its own step makes DeepSpeed drop them
            self.all_gather_params()
        for partition in self.optimizer_shards:
            partition.forget_gradients()
        for microbatch in range(microbatches):
            # Its documentation asks for this ahead of the forward pass.
            self._engine.set_gradient_accumulation_boundary(microbatch == microbatches - 1)
            loss = self._forward(stage_function, microbatch)
            with record_function(f"backward: stage 0, microbatch {microbatch}"):
                self._backward(loss)
        self._wait_for_device()  # copies to the host, and reductions on its own streams, may be under way
        for partition in self.optimizer_shards:
            partition.collect_gradients()
        self._has_gradients = True

    def forward(self, stage_function: StageFunction, microbatches: int) -> None:
        for microbatch in range(microbatches):
            self._forward(stage_function, microbatch)

    @torch.no_grad()
    def all_gather_params(self, may_overlap: bool = False) -> None:
        """DeepSpeed gathers by its own schedule."""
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
        for weights, partition in zip(optimizer.fp16_partitioned_groups_flat, self.optimizer_shards, strict=True):
            weights.copy_(partition.master)
        self._wait_for_device()  # it gathers on a stream of its own, which would not wait for these copies

    def wait_for(self, module: nn.Module) -> None:
        """Its own hooks do that."""

    def parameter_shards(self) -> list[Shard]:
        shards = []
        for declared in self._store.declared:
            with self._deepspeed.zero.GatheredParameters(declared.parameter):
                shards += self._store.shards(declared, declared.parameter.detach().clone())
        return shards

    def _forward(self, stage_function: StageFunction, microbatch: int) -> Tensor:
        with record_function(f"forward: stage 0, microbatch {microbatch}"):
            loss: Tensor = self._engine(lambda: stage_function(0, microbatch, DepthState(), lambda _: None)[1])
        return loss

    def _backward(self, loss: Tensor) -> None:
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
