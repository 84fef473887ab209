"""Says ahead of a run which of its stages will not fit."""

import logging

from attnres_parallel.runtime.errors import InputError
from attnres_parallel.runtime.world import node_ranks, world_size
from attnres_train.monitor.console import format_bytes
from attnres_train.planning.memory import ERROR, USABLE, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.stage_keys import periods_of
from attnres_train.schema.recipe import Recipe

log = logging.getLogger(__name__)


def too_large(needed: float, gpu_bytes: float, place: str, search: str) -> str:
    """`place` is the stage, in a recipe that has several."""
    return (
        f"this layout will not fit{place and ' in '}{place}: it needs about {format_bytes(needed)}, over {USABLE:.0%} "
        f"of a GPU's {format_bytes(gpu_bytes)}. Lower train.micro_batch, set train.recompute, or see {search}."
    )


def check_memory(recipe: Recipe, step: int, gpu_bytes: float, is_assumed: bool) -> None:
    """Checks the stages from `step` on. It fails if one is too large even allowing for the estimate's error."""
    if recipe.config.parallel.engine != "megatron":
        return
    cluster = Cluster(world_size(), node_ranks() or 8, gpu_bytes, flops=1, node_link=1, network_link=1)
    periods = periods_of(recipe)
    for period in periods:
        if period.step_ranges[-1].last < step and period is not periods[-1]:
            continue
        needed = max(rank.total for rank in peak_memory(Setup(period.config, cluster)))
        search = f"`attnres plan --world {cluster.world} --best 5`"
        message = too_large(needed, gpu_bytes, period.place if recipe.config.stages else "", search)
        if is_assumed:
            message += " That size is assumed, since this machine has no GPU: give yours with --gpu-gib."
        if needed / (1 + ERROR) > gpu_bytes:
            raise InputError(message)
        if needed > USABLE * gpu_bytes:
            log.warning(f"warning: {message}")
