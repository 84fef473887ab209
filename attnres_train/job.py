"""Joins the other ranks. Everything that one process can check alone is checked before that."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from attnres_parallel.control import Control
from attnres_parallel.errors import require
from attnres_parallel.fusion import inductor, require_compiler, set_compiler
from attnres_parallel.groups import Groups, make_groups
from attnres_parallel.layout import Layout
from attnres_parallel.watchdog import Watchdog
from attnres_parallel.world import choose_device, joined, world_size
from attnres_parallel.zero.package import load_deepspeed
from attnres_train.backend.choice import describe_backend, require_backend
from attnres_train.backend.fast_paths import require_fast_paths
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, flatten
from attnres_train.kernels.delta_rule import choose_delta_rule
from attnres_train.monitor.console import describe_layout, describe_model, start_logging
from attnres_train.residual.scheme import scheme_for

log = logging.getLogger(__name__)


class Job:
    def __init__(self, device: torch.device, control: Control, watchdog: Watchdog) -> None:
        self.device, self.control, self.watchdog = device, control, watchdog
        self.background_control = Control.among([list(range(world_size()))])  # for the thread that saves
        self._groups: dict[tuple[object, ...], Groups] = {}

    def begin(self, config: Config) -> tuple[Layout, Groups]:
        """All ranks call this together, once for each run."""
        layout, sizes = config.layout(world_size()), config.parallel
        log.info(f"{describe_model(config)}\n{describe_layout(layout)}\n{_describe_device(config, self.device)}")
        set_compiler(inductor if config.train.compiles_on(self.device.type) else None)
        key = (sizes.tp, sizes.cp, sizes.ep, sizes.pp, layout.placement[-1])
        if key not in self._groups:  # NCCL's buffers would pile up over a sweep
            self._groups[key] = make_groups(layout, self.device)
        return layout, self._groups[key]


@contextmanager
def join_job(configs: Sequence[Config]) -> Iterator[Job]:
    """For one run, or for the runs of a sweep."""
    device = usable_device(configs)
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on through the environment
    patience = configs[0].run.slow_timeout_seconds
    with joined(device, patience):
        control = Control.among([list(range(world_size()))])
        watchdog = Watchdog(control, patience)
        with watchdog.guarding():
            _require_agreement(configs, device, control)
            start_logging(control.rank)
            yield Job(device, control, watchdog)


def usable_device(configs: Sequence[Config]) -> torch.device:
    (device, *others) = {choose_device(config.run.device, config.run.share_gpus) for config in configs}
    require(not others, "The runs of a sweep must share their run.device. Start one sweep for each.")
    for config in configs:
        require_backend(config, device)
        require_fast_paths(config, device)
        if config.parallel.engine == "deepspeed":
            load_deepspeed(device)
        if config.train.compiles_on(device.type):
            require_compiler(device)
            if config.parallel.offload != "none":  # part of the update is then compiled for the host
                require_compiler(torch.device("cpu"))
        _describe_device(config, device)  # fails if another kernel is missing
    return device


def _describe_device(config: Config, device: torch.device) -> str:
    name = config.train.dtype_on(device.type)
    dtype = getattr(torch, name)
    delta_rule = f"KDA kernels: {choose_delta_rule(device, dtype).name}; " if "kda" in config.model.kinds else ""
    depth = scheme_for(config.residual, config.model).kernels_on(device, dtype)
    compiled = ", compiled" if config.train.compiles_on(device.type) else ""
    fast_paths = ", ".join(sorted(config.fast_paths_on(device.type))) or "none"
    return (
        f"Device: {device.type}, {name}{compiled}; {delta_rule}depth kernels: {depth}\n"
        f"Fast paths: {fast_paths}{describe_backend(config, device)}"
    )


def _require_agreement(configs: Sequence[Config], device: torch.device, control: Control) -> None:
    """Ranks that disagree on the layout would hang, and on anything else would train nonsense."""
    mine = [flatten(as_plain(config)) | {"run.device": device.type} for config in configs]
    firsts, way_out = control.from_rank(0, mine), "Give every node the same command and files."
    with control.together():
        require(
            len(mine) == len(firsts), f"Rank {control.rank} has {len(mine)} run(s), rank 0 {len(firsts)}. {way_out}"
        )
        for own, first in zip(mine, firsts, strict=True):
            for key, value in own.items():
                require(
                    first.get(key) == value,
                    f"Rank {control.rank} has {key}={value}, but rank 0 has {key}={first.get(key)}. {way_out}",
                )
