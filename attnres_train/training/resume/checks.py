"""What may differ between a checkpoint and the command that loads it."""

import json
import logging
from dataclasses import replace
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.checkpoint.storage import Manifest, UnusableCheckpointError
from attnres_train.config.secrets import has_reference
from attnres_train.config.traits import MayChange
from attnres_train.config.typed import as_plain, build, defaults, flatten
from attnres_train.data.config import has_begun
from attnres_train.data.corpus import same_tokens
from attnres_train.schema.config import Config
from attnres_train.schema.keys import in_effect, may_change
from attnres_train.schema.recipe import Recipe

log = logging.getLogger(__name__)

_REORDERS = "a change would repeat some samples and drop others"
# Why a key of that section cannot change on resuming, if it cannot. `_require_same_model` checks the model's keys.
_WHY_FIXED = {
    "run": _REORDERS,
    "train": f"{_REORDERS} (a new entry in `stages` can change it)",
    "optim": "one optimizer cannot use the other's state",
    **dict.fromkeys(["optim.mup_width", "optim.mup_layers"], "its weights were scaled for that value"),
}
_SCHEDULING = ("optim.", "train.steps", "train.tokens", "stages")
_NEW_RUN = "start a new run in another run.dir, from these weights with checkpoint.init_from"


def changed_keys(manifest: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each. A key that is newer than the checkpoint had its default."""
    old = flatten(json.loads(json.dumps(defaults(Config)))) | flatten(manifest.config)
    new = flatten(as_plain(config))
    old, new = (
        {key: in_effect(key, value) for key, value in values.items() if value != {} and not key.startswith("history.")}
        for values in (old, new)
    )
    return {key: (old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)}


def without_stored_secrets(manifest: Manifest, config: Config) -> Manifest:
    """Release 0.2 stored a variable's value where the configuration now has its reference."""

    def replaced(old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return {name: replaced(value, new.get(name)) for name, value in old.items()}
        return new if has_reference(new) and not has_reference(old) and old is not None else old

    return replace(manifest, config=replaced(manifest.config, as_plain(config)))


def with_stored_query_rate(config: Config, manifest: Manifest) -> Config:
    """A run keeps its factor unless another is given, so a change of the default never changes a run midway."""
    if config.residual.query_lr_multiplier is not None:
        return config
    stored = manifest.config["residual"]["query_lr_multiplier"]
    return replace(config, residual=replace(config.residual, query_lr_multiplier=stored))


def announce_changes(manifest: Manifest, recipe: Recipe) -> None:
    step = manifest.progress.step + 1
    changes = changed_keys(manifest, recipe.config)
    for key, (old, new) in changes.items():
        if key in ("checkpoint.init_from", "checkpoint.fork_from"):  # which only a run without checkpoints reads
            continue
        is_argument = key.startswith("callbacks.")  # release 0.2 may have stored a secret there
        log.info(f"  {key} changes{'' if is_argument else f' from {old}'} to {new}")
    if step <= recipe.config.train.steps and any(key.startswith(_SCHEDULING) for key in changes):
        before = Recipe(build(Config, manifest.config)).at(step - 1).learning_rate(step - 1)
        log.info(f"  the learning rate goes from {before:.3g} to {recipe.at(step).learning_rate(step):.3g}")


def check_resumable(manifest: Manifest, config: Config, checkpoint: str) -> None:
    """`checkpoint` says which one it is."""
    progress = manifest.progress
    _require_same_model(manifest, config, checkpoint, MayChange.ON_RESUME)
    for key, (old, new) in changed_keys(manifest, config).items():
        reason = _WHY_FIXED.get(key) or _WHY_FIXED.get(key.partition(".")[0])
        require(
            may_change(key, MayChange.ON_RESUME) or not reason,
            f"{key}={new}, but {checkpoint} has {key}={old}, and {reason}. Set it back, or {_NEW_RUN}.",
        )
    # Because the checkpoints written from then on record the window, the same command goes back only once.
    for first, last in config.data.skip_steps:
        if first <= progress.step and [first, last] not in progress.data.skipped:
            raise UnusableCheckpointError(
                f"step {progress.step} was trained on what data.skip_steps=[[{first},{last}]] leaves out"
            )


def check_changes_take_effect(manifest: Manifest, recipe: Recipe, checkpoint: str) -> None:
    """Refuses a changed key that a stage or a phase has already taken over, unless that has been changed too."""
    config, progress = recipe.config, manifest.progress
    changes = changed_keys(manifest, config)
    begun = list(config.stages.items())[: recipe.at(progress.step + 1).stage]
    rivals = {
        _whole_key(key): f"stages.{name}.{_whole_key(key)}" for name, stage in begun for key in flatten(stage.changes)
    }
    if any(has_begun(phase, progress.step + 1, progress.tokens) for phase in config.data.phases):
        rivals["data.weights"] = "data.phases"
    for key, (old, new) in changes.items():
        rival = rivals.get(_whole_key(key))
        require(
            not rival or any(f"{changed}.".startswith(f"{rival}.") for changed in changes),
            f"{key}={new} would have no effect, since {rival} has taken its place. Set it back to {old}, as "
            f"{checkpoint} has it, and change {rival}.",
        )


def _whole_key(key: str) -> str:
    """A mixture by name is one key, which a stage replaces whole."""
    return "data.weights" if key.startswith("data.weights.") else key


def check_long_enough(manifest: Manifest, recipe: Recipe, checkpoint: str) -> None:
    train = recipe.config.train
    step = manifest.progress.step
    require(
        train.tokens > recipe.at(step - 1).tokens_after(step - 1) if train.tokens else train.steps >= step,
        f"{f'train.tokens={train.tokens}' if train.tokens else f'train.steps={train.steps}'} lies before {checkpoint}. "
        "Raise it, or use another run.dir.",
    )


def check_can_start_from(manifest: Manifest, config: Config) -> None:
    """A new run may add AttnRes to a PreNorm model, and new tokens to its vocabulary."""
    free = ["residual."] if leaves_prenorm(manifest, config) else []
    if config.model.vocab_size > manifest.config["model"]["vocab_size"]:
        free.append("model.vocab_size")
    checkpoint = f"checkpoint.init_from={config.checkpoint.init_from}"
    _require_same_model(manifest, config, checkpoint, MayChange.IN_NEW_RUN, tuple(free))


def leaves_prenorm(manifest: Manifest, config: Config) -> bool:
    return manifest.config["residual"]["name"] == "prenorm" and config.residual.name != "prenorm"


def _require_same_model(
    manifest: Manifest, config: Config, checkpoint: str, occasion: MayChange, free: tuple[str, ...] = ()
) -> None:
    """`free` has the beginnings of further keys that may differ."""
    for key, (old, new) in changed_keys(manifest, config).items():
        is_unused = key == "residual.block_size" and config.residual.name != "block"
        is_unused |= key == "residual.like_sum" and not (old or new)
        is_free = may_change(key, occasion) or key.startswith(free)
        require(
            not key.startswith(("model.", "residual.")) or is_free or is_unused,
            f"{key}={new}, but {checkpoint} has {key}={old}, and its weights belong to that model. "
            "Set it back, or train a new model in another run.dir.",
        )


def check_same_sources(manifest: Manifest, config: Config, data: list[dict[str, Any]], checkpoint: str) -> None:
    """By content, so that the files may move. New sources are no danger: they start at their beginning."""
    now = config.data
    paths, val_paths = ([entry for _, entry in named] for named in (now.training, now.validation))
    for old in () if now.allow_changes else manifest.data:
        require(
            any(same_tokens(old, new) for new in data),
            f"data.paths={paths} with data.val_fraction={now.val_fraction} and data.val_paths="
            f"{val_paths} no longer gives the training tokens that {old['entry']}.bin gave for {checkpoint}. "
            "Restore the files and keys, or set data.allow_changes=true: a changed source then starts anew, "
            "and may repeat samples.",
        )
