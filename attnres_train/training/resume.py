"""What may differ between a checkpoint and the command that loads it."""

import json
from collections.abc import Collection
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.checkpoint.storage import Manifest, UnusableCheckpointError
from attnres_train.config.typed import as_plain, defaults, flatten
from attnres_train.data.corpus import Corpus, same_tokens
from attnres_train.schema.config import Config

# The keys of these two sections that do not change what the weights mean.
_TRAINING_KEYS = (
    "model.moe.bias_rate",
    "model.moe.balance_weight",
    "model.source",
    "model.family",
    "model.backend",
    "model.fp8",
    "residual.kernels",
    "residual.query_lr_multiplier",
)
_REORDERS = "a change would repeat some samples and drop others"
_FIXED = {
    "run.seed": _REORDERS,
    "train.seq_len": _REORDERS,
    **dict.fromkeys(["optim.name", "optim._target_"], "one optimizer cannot use the other's state"),
}
_NEW_RUN = "start a new run in another run.dir, from these weights with checkpoint.init_from"


def changed_keys(manifest: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each. A key that is newer than the checkpoint had its default."""
    old = flatten(json.loads(json.dumps(defaults(Config)))) | flatten(manifest.config)
    new = flatten(as_plain(config))
    old, new = ({key: value for key, value in each.items() if value != {}} for each in (old, new))
    return {key: (old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)}


def check_resumable(manifest: Manifest, config: Config, data: list[dict[str, Any]]) -> None:
    progress = manifest.progress
    checkpoint = f"the checkpoint of step {progress.step} in {config.run.dir}"
    _require_same_model(manifest, config, checkpoint, _TRAINING_KEYS)
    for key, (old, new) in changed_keys(manifest, config).items():
        require(
            key not in _FIXED,
            f"{key}={new}, but {checkpoint} has {key}={old}, and {_FIXED.get(key)}. Set it back, or {_NEW_RUN}.",
        )
    if not config.data.allow_changes:
        _require_old_sources(manifest, config, data, checkpoint)
    # Because the checkpoints written from then on record the window, the same command goes back only once.
    for first, last in config.data.skip_steps:
        if first <= progress.step and [first, last] not in progress.data.skipped:
            raise UnusableCheckpointError(
                f"step {progress.step} was trained on what data.skip_steps=[[{first},{last}]] leaves out"
            )
    require(
        config.train.steps >= progress.step,
        f"train.steps={config.train.steps} lies before {checkpoint}. Raise it, or use another run.dir.",
    )


def check_can_start_from(manifest: Manifest, config: Config, corpus: Corpus) -> None:
    """Longer contexts go with a larger rotary base."""
    sections = ("model.rope_", "residual.") if leaves_prenorm(manifest, config) else "model.rope_"
    free = [
        *_TRAINING_KEYS,
        "model.init_std",
        *(key for key in changed_keys(manifest, config) if key.startswith(sections)),
    ]
    checkpoint = f"checkpoint.init_from={config.checkpoint.init_from}"
    _require_same_model(manifest, config, checkpoint, free)
    if not config.data.allow_changes:
        _require_same_tokenizer(manifest, corpus, checkpoint)


def leaves_prenorm(manifest: Manifest, config: Config) -> bool:
    return manifest.config["residual"]["name"] == "prenorm" and config.residual.name != "prenorm"


def _require_same_model(manifest: Manifest, config: Config, checkpoint: str, free: Collection[str]) -> None:
    for key, (old, new) in changed_keys(manifest, config).items():
        is_unused = key == "residual.block_size" and config.residual.name != "block"
        is_unused |= key == "residual.like_sum" and not (old or new)
        require(
            not key.startswith(("model.", "residual.")) or key in free or is_unused,
            f"{key}={new}, but {checkpoint} has {key}={old}, and its weights belong to that model. "
            "Set it back, or train a new model in another run.dir.",
        )


def _require_old_sources(manifest: Manifest, config: Config, data: list[dict[str, Any]], checkpoint: str) -> None:
    """By content, so that the files may move. New sources are no danger: they start at their beginning."""
    now = config.data
    for old in manifest.data:
        require(
            any(same_tokens(old, new) for new in data),
            f"data.paths={list(now.paths)} with data.val_fraction={now.val_fraction} and data.val_paths="
            f"{list(now.val_paths)} no longer gives the training tokens that {old['entry']}.bin gave for {checkpoint}. "
            "Restore the files and keys, or set data.allow_changes=true: a changed source then starts anew, "
            "and may repeat samples.",
        )


def _require_same_tokenizer(manifest: Manifest, corpus: Corpus, checkpoint: str) -> None:
    if corpus.tokenizer is None:
        return
    for known in manifest.tokenizers:
        difference = corpus.tokenizer.difference(known)
        require(
            not difference,
            f"The data was prepared with the tokenizer {corpus.tokenizer.name}, but {checkpoint} was trained with "
            f"{known.name}: {difference}. Prepare it again, or set data.allow_changes=true if that is meant.",
        )
