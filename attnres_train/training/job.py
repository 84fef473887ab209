"""Joins the other ranks. Everything that one process can check alone is checked before that."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.fusion import inductor, keep_compiled_kernels, set_compiler
from attnres_parallel.runtime.groups import Groups, make_groups
from attnres_parallel.runtime.layout import Layout
from attnres_parallel.runtime.watchdog import Watchdog
from attnres_parallel.runtime.world import joined, world_size
from attnres_train.config.secrets import concealing_errors
from attnres_train.config.typed import as_plain, flatten
from attnres_train.monitor.console import describe_layout, describe_model, start_logging
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.schema.sections import RunConfig
from attnres_train.training.device import (
    describe_device,
    usable_device,
)
from attnres_train.training.links import check_links

log = logging.getLogger(__name__)


class Job:
    """The ranks that a launcher started. They may train several runs in turn."""

    def __init__(self, device: torch.device, control: Control, watchdog: Watchdog) -> None:
        self.device = device
        self.control = control
        self.watchdog = watchdog
        self.background_control = Control.among([list(range(world_size()))])  # for the thread that saves
        self._groups: dict[tuple[object, ...], Groups] = {}

    def begin(self, config: Config) -> tuple[Layout, Groups]:
        """All ranks call this together, once for each run or stage of one."""
        layout = config.layout(world_size())
        log.info(f"{describe_model(config)}\n{describe_layout(layout)}\n{describe_device(config, self.device)}")
        compiles = config.train.compiles_on(self.device.type)
        if compiles or self.device.type == "cuda":
            keep_compiled_kernels()
        set_compiler(inductor if compiles else None)
        return layout, self.groups_for(layout, config.run)

    def groups_for(self, layout: Layout, run: RunConfig) -> Groups:
        sizes = layout.config
        key = (sizes.tp, sizes.cp, sizes.ep, sizes.pp, layout.placement[-1])
        if key not in self._groups:  # NCCL's buffers would pile up over a sweep
            self._groups[key] = make_groups(layout, self.device)
            if run.check_links:
                self.watchdog.expect_progress_within(run.timeout_seconds)
                check_links(self._groups[key])
                self.watchdog.expect_progress_within(run.slow_timeout_seconds)
        return self._groups[key]


@contextmanager
def join_job(configs: Sequence[Config]) -> Iterator[Job]:
    """For one run, or for the runs of a sweep."""
    device = usable_device([period_config for config in configs for period_config in Recipe(config).configs()])
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on through the environment
    patience = configs[0].run.slow_timeout_seconds
    with joined(device, patience):
        control = Control.among([list(range(world_size()))])
        watchdog = Watchdog(control, patience)
        with watchdog.guarding(), concealing_errors():
            _require_agreement(configs, device, control)
            start_logging(control.rank)
            yield Job(device, control, watchdog)


def _require_agreement(configs: Sequence[Config], device: torch.device, control: Control) -> None:
    """Ranks that disagree on the layout would hang, and on anything else would train nonsense."""
    mine = [flatten(as_plain(config)) | {"run.device": device.type} for config in configs]
    firsts = control.from_rank(0, mine)
    way_out = "Give every node the same command and files."
    with control.error_guard():
        require(
            len(mine) == len(firsts), f"Rank {control.rank} has {len(mine)} run(s), rank 0 {len(firsts)}. {way_out}"
        )
        for local, first in zip(mine, firsts, strict=True):
            for key, value in local.items():
                require(
                    first.get(key) == value,
                    f"Rank {control.rank} has {key}={value}, but rank 0 has {key}={first.get(key)}. {way_out}",
                )
