"""What may differ between a checkpoint and the command that resumes it."""

from typing import Any

from attnres_parallel.errors import require
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, build, flatten

_FREE_MODEL_KEYS = (
    "model.moe.bias_rate",
    "model.moe.balance_weight",
    "residual.kernels",
    "residual.query_lr_multiplier",
)
_WAY_OUT = "Set it back, or start a new run in another run.dir."


def changed_keys(manifest: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each. A key that is newer than the checkpoint had its default."""
    old, new = flatten(as_plain(build(Config, manifest.config))), flatten(as_plain(config))
    return {key: (old[key], new[key]) for key in new if old[key] != new[key]}


def check_resumable(manifest: Manifest, config: Config, data: list[dict[str, Any]]) -> None:
    checkpoint = f"the checkpoint of step {manifest.progress.step} in {config.run.dir}"
    for key, (old, new) in changed_keys(manifest, config).items():
        reason = _why_fixed(key, config)
        require(reason is None, f"{key}={new}, but {checkpoint} has {key}={old}, and {reason}. {_WAY_OUT}")
    require(
        config.train.steps >= manifest.progress.step,
        f"train.steps={config.train.steps} lies before {checkpoint}. Raise it, or use another run.dir.",
    )
    # By content, so that the files may move.
    old_prefixes = [file["prefix"] for file in manifest.data]
    require(
        len(data) == len(manifest.data),
        f"data.paths={list(config.data.paths)}, but {checkpoint} was trained on {old_prefixes}. {_WAY_OUT}",
    )
    for old, new in zip(manifest.data, data, strict=True):
        require(
            old["fingerprint"] == new["fingerprint"],
            f"{new['prefix']}.bin in data.paths holds other tokens than {old['prefix']}.bin did for {checkpoint}. "
            "Restore the file, or start a new run in another run.dir.",
        )
        require(
            old["training_tokens"] == new["training_tokens"],
            f"data.val_fraction={config.data.val_fraction} and data.val_paths={list(config.data.val_paths)} hold out "
            f"another part of {new['prefix']} than for {checkpoint}, which would reshuffle the data. {_WAY_OUT}",
        )


def _why_fixed(key: str, config: Config) -> str | None:
    if key in ("run.seed", "train.seq_len"):
        return "a change would repeat some samples and drop others"
    if key == "optim.name":
        return "one optimizer cannot use the other's state"
    is_unused = key == "residual.block_size" and config.residual.name != "block"
    if key.startswith(("model.", "residual.")) and key not in _FREE_MODEL_KEYS and not is_unused:
        return "the weights belong to that model"
    return None
