"""Spreads a trained model over the ranks that a launcher started, whatever layout trained it.

Each copy of the model is one tensor-parallel group, whose ranks also deal out the experts. Copies share the work.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from attnres_parallel.errors import InputError, RunError, require
from attnres_parallel.fusion import inductor, set_compiler
from attnres_parallel.groups import Groups, make_groups
from attnres_parallel.layout import Layout, ParallelConfig
from attnres_parallel.world import DeviceChoice, choose_device, joined, world_size
from attnres_train.config.schema import Config
from attnres_train.job import usable_device
from attnres_train.model.config import ModelConfig

Item = TypeVar("Item")
Result = TypeVar("Result")

# The checks that are shared with training name its keys.
_FLAG_FOR_KEY = {
    "run.device=": "--device ",
    "train.dtype=": "--dtype ",
    "set the slower train.compile=false": "use --device cpu",
}


def layout_for(model: ModelConfig, world: int, tp: int | None) -> Layout:
    """By default one copy takes as many ranks as can split it."""
    sizes = [model.heads, model.mlp_hidden, model.vocab_size, *([model.key_heads] if "gqa" in model.kinds else [])]
    most = math.gcd(world, *sizes)
    tp = tp or most
    require(
        most % tp == 0,
        f"--tp {tp} must divide the job's {world} rank(s), and the model's heads, key heads, MLP width and vocabulary. "
        f"Choose from {', '.join(str(size) for size in range(1, most + 1) if most % size == 0)}"
        f"{', or launch more ranks with torchrun' if tp > world else ''}.",
    )
    return Layout(ParallelConfig(tp=tp, ep=math.gcd(tp, model.moe.experts or 1)), world)


def for_this_machine(config: Config, device: DeviceChoice, dtype: Any) -> Config:
    """A run's configuration, without what tied it to the machine that trained it."""
    return replace(
        config,
        run=replace(config.run, device=device),
        train=replace(config.train, dtype=dtype or config.train.dtype, compile=None, fast_paths=()),
        residual=replace(config.residual, kernels="torch" if config.residual.kernels == "torch" else "auto"),
    )


@contextmanager
def join_ranks(config: Config, tp: int | None) -> Iterator[Groups]:
    layout, device = layout_for(config.model, world_size(), tp), _device(config)
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on through the environment
    set_compiler(inductor if config.train.compiles_on(device.type) else None, sizes_vary=True)
    with joined(device, config.run.slow_timeout_seconds):
        try:
            yield make_groups(layout, device)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise RunError(
                f"The {device.type} device is out of memory. Lower --batch or --chunk, or spread the model over more "
                "ranks with torchrun and --tp."
            ) from None


def copies(groups: Groups) -> int:
    return groups.split_replicas.size()


def share(groups: Groups, items: Sequence[Item], work: Callable[[Item], Result]) -> list[Result]:
    """The copies take turns at the items. Rank 0 gets the results in order, and the others none."""
    with groups.control.together():
        own = [work(item) for item in items[groups.data_rank :: copies(groups)]]
    by_copy = groups.control.gather_on_first_rank(own)[:: groups.tensor.size()]
    return [by_copy[i % len(by_copy)][i // len(by_copy)] for i in range(len(items))] if by_copy else []


def batched(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _device(config: Config) -> torch.device:
    try:
        if not config.run.share_gpus and choose_device(config.run.device, share_gpus=True).type == "cuda":
            _require_a_gpu_each(config)
        return usable_device([config])
    except InputError as error:
        message = str(error)
        for key, flag in _FLAG_FOR_KEY.items():
            message = message.replace(key, flag)
        raise InputError(message) from None


def _require_a_gpu_each(config: Config) -> None:
    try:
        choose_device(config.run.device, share_gpus=False)
    except InputError:
        raise InputError("This node runs more ranks than it has GPUs. Launch one a GPU, or use --device cpu.") from None
