"""Checks a real step's collectives by NCCL's rules, which gloo and a lucky run on GPUs both forgive."""

import torch

from attnres_parallel.pipeline.check import check_posts
from attnres_parallel.pipeline.collective_trace import CollectiveTrace
from attnres_parallel.pipeline.program import ScheduleError
from attnres_parallel.runtime.control import Control
from attnres_train.training.engine import Engine
from attnres_train.verify.one_process import LR, draw_batch


def record_step(engine: Engine) -> CollectiveTrace:
    """Traces a step that follows another, and so begins by gathering weights."""
    config = engine.config
    trace = CollectiveTrace()
    batch = engine.own_rows(draw_batch(config, torch.Generator().manual_seed(config.run.seed)))
    engine.update(LR, engine.compute_gradients(batch).grad_norm, 0)
    with trace.recording():
        engine.update(LR, engine.compute_gradients(batch).grad_norm, 1)
    return trace


def first_fault(trace: CollectiveTrace, control: Control) -> str | None:
    """All ranks call this, and get the same answer."""
    everyone = control.gather_on_first_rank(([collective.post for collective in trace.posted], trace.faults[:1]))
    faults = [f"rank {rank}: {fault}" for rank, (_, rank_faults) in enumerate(everyone) for fault in rank_faults]
    try:
        check_posts([posts for posts, _ in everyone])
    except ScheduleError as error:
        faults.append(str(error))
    return control.from_rank(0, next(iter(faults), None))
