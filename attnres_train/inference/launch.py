"""Spreads a trained model over the ranks that a launcher started, whatever layout trained it.

Each copy of the model is one tensor-parallel group, whose ranks also deal out the experts. Copies share the work.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from attnres_parallel.runtime.errors import RunError, SettingError, is_out_of_memory, require
from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_parallel.runtime.groups import Groups, make_groups
from attnres_parallel.runtime.layout import Layout, ParallelConfig
from attnres_parallel.runtime.watchdog import Watchdog
from attnres_parallel.runtime.world import DeviceChoice, joined, world_size
from attnres_train.config.typed import FrozenDict
from attnres_train.inference.model import DivergedError
from attnres_train.model.config import ModelConfig
from attnres_train.optim.config import OptimConfig
from attnres_train.schema.config import Config
from attnres_train.training.device import usable_device

Item = TypeVar("Item")
Result = TypeVar("Result")


def layout_for(model: ModelConfig, world: int, tp: int | None) -> Layout:
    """By default one copy takes as many ranks as can split it."""
    most = math.gcd(world, *model.tp_splits().values())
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
        callbacks=FrozenDict(),
        optim=OptimConfig(),
        run=replace(config.run, device=device),
        train=replace(config.train, dtype=dtype or config.train.dtype, compile=None, fast_paths=()),
        residual=replace(config.residual, kernels="torch" if config.residual.kernels == "torch" else "auto"),
    )


@contextmanager
def join_ranks(config: Config, tp: int | None, seconds: float | None = None) -> Iterator[Groups]:
    """Several ranks end their job once none has made progress for `seconds`."""
    layout = layout_for(config.model, world_size(), tp)
    device = _device(config)
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on through the environment
    set_compiler(inductor if config.train.compiles_on(device.type) else None, sizes_vary=True)
    seconds = seconds or config.run.slow_timeout_seconds
    with joined(device, seconds), ExitStack() as stack:
        try:
            groups = make_groups(layout, device)
            if layout.world > 1:
                watchdog = Watchdog(groups.control, seconds, "If it was only slow, raise --timeout.")
                stack.enter_context(watchdog.guarding())
                groups = replace(groups, report_progress=watchdog.report_progress)
            yield groups
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            advice = "Lower --batch or --chunk, or spread the model over more ranks with torchrun and --tp."
            # With several ranks it goes to the watchdog, as the others do not know of it.
            raise (RunError if layout.world == 1 else MemoryError)(
                f"The {device.type} device is out of memory. {advice}"
            ) from None


def copies(groups: Groups) -> int:
    return groups.dp_cp.size()


def share(
    groups: Groups,
    items: Sequence[Item],
    work: Callable[[Any], Result],
    read: Callable[[Item], Any] = lambda item: item,
) -> list[Result]:
    """The copies take turns at the items. Rank 0 gets the results in order, and the others none.

    `read` holds no collective, and may fail on any rank. `work` gets what it gives, and fails only by diverging.
    """
    results = []
    for round_ in batched(items, copies(groups)):
        with groups.control.error_guard():
            inputs = list(map(read, round_[groups.data_rank : groups.data_rank + 1]))
        local_results: list[Result] = []
        failure = None
        try:
            local_results = list(map(work, inputs))
        except DivergedError as error:
            failure = error
        groups.report_progress()
        groups.control.raise_any(failure)
        results += [
            result
            for copy in groups.control.gather_on_first_rank(local_results)[:: groups.tp.size()]
            for result in copy
        ]
    return results


def batched(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _device(config: Config) -> torch.device:
    try:
        return usable_device([config])
    except SettingError as error:
        raise error.naming(device="--device ", dtype="--dtype ", share="", eager="use --device cpu") from None
