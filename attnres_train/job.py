"""Joins the other ranks. Everything that one process can check alone is checked before this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attnres_parallel.control import Control
from attnres_parallel.errors import require
from attnres_parallel.groups import Groups, make_groups
from attnres_parallel.layout import Layout
from attnres_parallel.world import choose_device, joined
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, flatten
from attnres_train.kernels.choice import choose_kernels
from attnres_train.monitor.console import describe_layout, describe_model, start_logging

log = logging.getLogger(__name__)


@contextmanager
def job(config: Config, layout: Layout) -> Iterator[Groups]:
    device = choose_device(config.run.device, config.run.share_gpus)
    hardware = [device.type, dtype := config.train.dtype_on(device.type)]
    if config.residual.name != "prenorm":
        hardware.append(f"{choose_kernels(config.residual.kernels, device, getattr(torch, dtype)).name} depth kernels")
    with joined(device):
        # Ranks that disagree on the layout would hang in making their groups.
        control, mine = Control.among([list(range(layout.world))]), flatten(as_plain(config))
        first = control.from_rank(0, mine)
        with control.together():
            for key, value in mine.items():
                require(
                    first.get(key) == value,
                    f"Rank {control.rank} has {key}={value}, but rank 0 has {key}={first.get(key)}. "
                    "Give every node the same command and files.",
                )
        start_logging(control.rank)
        log.info(f"{describe_model(config)}\n{describe_layout(layout)}\nDevice: {', '.join(hardware)}")
        yield make_groups(layout, device)
