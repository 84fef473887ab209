"""What can be checked of a run in a moment, before torch is imported."""

from importlib.util import find_spec
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.world import world_size
from attnres_train.data.paths import entries_by_key, find_prefixes
from attnres_train.files.disk import require_writable
from attnres_train.files.last_checkpoint import saved_step
from attnres_train.files.remote import is_url
from attnres_train.monitor.run_folder import require_own_folder
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe


def next_step(config: Config) -> int:
    """Returns the step that comes next, as far as the run's folder tells.

    Stages that are over need not fit this job.
    """
    return saved_step(Path(config.run.dir)) + 1


def require_data(config: Config) -> None:
    require(
        config.data.training,
        "data.paths=[] names no data. Run `attnres prepare INPUT --out PREFIX`, and set 'data.paths=[PREFIX]'.",
    )
    for key, entry in entries_by_key(config.data):
        find_prefixes(key, entry)


def check_without_torch(config: Config) -> None:
    recipe = Recipe(config)
    recipe.check_layout(world_size(), config.train.steps if config.checkpoint.fork_from else next_step(config))
    data = config.data
    require_data(config)
    for keys in (config.eval for config in recipe.configs()):
        require(
            data.validation or data.val_fraction or not keys.every,
            f"eval.every={keys.every}, but data.val_fraction=0 holds nothing out. "
            "Raise it, give data.val_paths, or set eval.every=0.",
        )
        require(
            not keys.tasks or find_spec("lm_eval"), "eval.tasks needs lm-evaluation-harness. Install the eval extra."
        )
    require(
        not config.log.tensorboard or find_spec("tensorboardX"),
        "log.tensorboard needs tensorboardX. Install the tensorboard extra.",
    )
    if config.checkpoint.dir and not is_url(config.checkpoint.dir):
        require_writable(Path(config.checkpoint.dir), f"checkpoint.dir={config.checkpoint.dir}")
    require_writable(Path(config.run.dir), f"run.dir={config.run.dir}")
    require_own_folder(Path(config.run.dir))
