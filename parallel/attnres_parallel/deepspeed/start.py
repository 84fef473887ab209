"""Hands a rank's parameters to DeepSpeed."""

import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnres_parallel.params.buffer import ALIGNMENT
from attnres_parallel.params.sharding import ParameterStore
from attnres_parallel.roles import Role
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.layout import ParallelConfig

BUCKET_ELEMENTS = 2**25


class _Root(nn.Module):
    """DeepSpeed follows calls of one module. This one runs any function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor | None]) -> Tensor | None:
        return function()


class _Idle(torch.optim.Optimizer):
    """DeepSpeed shows an optimizer one flat partition at a time, and too late to skip the step. Ours runs before."""

    def step(self, closure: Any = None) -> Any:
        pass


def start_engine(deepspeed: Any, model: nn.Module, store: ParameterStore, config: ParallelConfig) -> Any:
    """All ranks call this together. The weights are zero until their owners fill the master weights."""
    root = _Root(model)
    settings = _settings(store, config)
    ranks = _as_mpu(store.groups)
    optimizer = _Idle([{"params": parameters} for parameters in _by_role(store)], {"lr": 0.0})

    # It takes this for its GPU's number, in passes too. Ranks may share a GPU, and a lone process has no such name.
    os.environ["LOCAL_RANK"] = str(store.groups.device.index or 0)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # it demands that they agree, though mpirun started torchrun
    deepspeed.init_distributed()  # it adopts torch's
    for declared in store.declared:
        declared.parameter.data = torch.zeros(declared.parameter.shape, dtype=store.dtype, device=store.groups.device)
        if config.zero_stage == 3:  # cut at once, so that no rank ever holds the whole model
            deepspeed.zero.Init(
                module=nn.ParameterList([declared.parameter]),
                data_parallel_group=store.groups.world,
                config_dict_or_path=settings,
                dtype=store.dtype,
                mpu=ranks,
            )
    if config.zero_stage == 3:
        # It gathers a module's parameters when the module is called, which a container never is.
        for container in (module for module in model.modules() if isinstance(module, nn.ParameterDict)):
            for parameter in container.values():
                deepspeed.zero.register_external_parameter(root, parameter)
        # It calls barriers on the default group. Unless that has been used, NCCL guesses the GPU from the global rank.
        dist.all_reduce(torch.zeros(1, device=store.groups.device))
    return deepspeed.initialize(model=root, optimizer=optimizer, config=settings, mpu=ranks)[0]


def _by_role(store: ParameterStore) -> list[list[nn.Parameter]]:
    """DeepSpeed lays parameters end to end, where one of an odd size would misalign all after it.

    Stage 3 joins the roles too, and a lone rank computes on that very memory. So matrices come first.
    """
    alike: dict[Role, dict[float, list[nn.Parameter]]] = {Role.MATRIX: {}, Role.TABLE: {}}
    for declared in sorted(store.declared, key=lambda sharded: -math.gcd(sharded.parameter.numel(), ALIGNMENT)):
        alike.setdefault(declared.role, {}).setdefault(declared.lr_scale, []).append(declared.parameter)
    return [parameters for by_rate in alike.values() for parameters in by_rate.values()]


def _settings(store: ParameterStore, config: ParallelConfig) -> dict[str, Any]:
    """DeepSpeed's sizes default to 0.5 or 1 billion elements, which would keep all of a smaller model gathered."""
    parameters = [declared.parameter for declared in store.declared]
    largest = max(map(Tensor.numel, parameters))
    total = sum(map(Tensor.numel, parameters))
    zero: dict[str, Any] = {
        "stage": config.zero_stage,
        "overlap_comm": config.overlap,  # by default only stage 3 has it
        "reduce_bucket_size": min(BUCKET_ELEMENTS, total // 8),
        "sub_group_size": 4 * BUCKET_ELEMENTS,  # its step copies this many gradients at a time
        "stage3_param_persistence_threshold": max(
            (len(parameter) for parameter in parameters if parameter.dim() == 1), default=0
        ),
        "stage3_prefetch_bucket_size": largest,
        "stage3_max_live_parameters": 3 * largest,
        "stage3_max_reuse_distance": largest,
        "memory_efficient_linear": False,  # it would replace torch's linear for the whole process
    }
    on_host = {"device": "cpu", "pin_memory": True}
    if config.offload != "none":
        zero["offload_optimizer"] = on_host
    if config.offload == "all":
        zero["offload_param"] = on_host
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the caller says where a step ends
        "bf16": {"enabled": store.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "gradient_allreduce_op": "mean" if config.zero_stage == 3 else "sum",
        "gradient_clipping": 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU ahead of every microbatch
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _as_mpu(groups: Groups) -> SimpleNamespace:
    """Left alone, it would make a group that times out, and whose collectives NCCL does not order with ours."""
    return SimpleNamespace(
        get_data_parallel_group=lambda: groups.world,
        get_data_parallel_world_size=groups.world.size,
        get_data_parallel_rank=groups.world.rank,
        get_model_parallel_group=lambda: groups.tp,
        get_model_parallel_world_size=groups.tp.size,
        get_model_parallel_rank=groups.tp.rank,
    )
