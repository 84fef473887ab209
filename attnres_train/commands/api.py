"""`attnres train` as a function."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from attnres_parallel.runtime.driver import give_streams_their_own_queues
from attnres_parallel.runtime.errors import require
from attnres_train.loading import load_config
from attnres_train.training.early_checks import check_without_torch

if TYPE_CHECKING:
    from attnres_train.training.trainer import Outcome


def train(config: Mapping[str, Any] | str | os.PathLike[str], *overrides: str) -> Outcome:
    """Trains a model, or resumes its run. Under torchrun, every rank calls it.

    `config` is a YAML file, or the same content as nested dictionaries. `overrides` are the command line's words, such
    as "model=tiny" and "train.steps=100". The result has `step`, `stop_reason` and the last step's `metrics`.
    """
    give_streams_their_own_queues()
    import torch.distributed as dist

    from attnres_train.evaluation.during_training import TaskScorer
    from attnres_train.training.api import train_runs
    from attnres_train.training.stopping import StopRequests

    require(not dist.is_initialized(), "train() makes its own process group. Call it without init_process_group.")
    source: Any = os.fspath(config) if isinstance(config, str | os.PathLike) else _as_yaml_would_give(config)
    loaded = load_config(overrides, name=source)
    check_without_torch(loaded)
    stops = StopRequests()
    try:
        outcome = train_runs([loaded], stops, TaskScorer)
    finally:
        stops.restore_signals()
    assert outcome
    return outcome


def _as_yaml_would_give(config: Any) -> Any:
    """With paths as text, and tuples as lists."""
    plain = OmegaConf.to_container(config) if OmegaConf.is_config(config) else config
    return json.loads(json.dumps(plain, default=os.fspath))
