"""The keys that change how a run is carried out or watched, and not what it learns."""

_SECTIONS = (
    "run.",
    "log.",
    "eval.",
    "diagnostics.",
    "profile.",
    "checkpoint.",
    "wandb.",
    "parallel.",
    "callbacks",
    "history.checksum",
)
_KEYS = (
    "train.micro_batch",
    "train.recompute",
    "train.compile",
    "train.fast_paths",
    "train.stop_at",
    "residual.kernels",
    "model.backend",
    "model.source",
    "model.family",
)
VALIDATION_KEYS = ("eval.batches", "eval.tokens")  # which change what the validation loss means
_EXCEPTIONS = ("run.seed", "checkpoint.init_from", "checkpoint.fork_from", *VALIDATION_KEYS)

# The keys of `model` and `residual` that do not change what the weights mean.
TRAINING_KEYS = (
    "model.moe.bias_rate",
    "model.moe.balance_weight",
    "model.moe.z_loss",
    "model.z_loss",
    "model.mtp_weight",
    "model.source",
    "model.family",
    "model.backend",
    "model.fp8",
    "residual.kernels",
    "residual.query_lr_multiplier",
)


def is_incidental(key: str) -> bool:
    return (key.startswith(_SECTIONS) or key in _KEYS) and key not in _EXCEPTIONS


def changes_the_function(key: str) -> bool:
    """Whether the same weights would compute something else under another value of it."""
    return key.startswith(("model.", "residual.")) and key not in (*TRAINING_KEYS, "model.init_std")


def in_effect(key: str, value: object) -> object:
    """For comparing runs. Once a run has begun, `data.separate_documents` is true wherever it was needed."""
    return bool(value) if key == "data.separate_documents" else value
