"""The keys that change how a run is carried out or watched, and not what it learns."""

_SECTIONS = ("run.", "log.", "eval.", "diagnostics.", "profile.", "checkpoint.", "wandb.", "parallel.", "callbacks")
_KEYS = (
    "train.micro_batch",
    "train.recompute",
    "train.compile",
    "train.fast_paths",
    "train.stop_at",
    "residual.kernels",
    "model.backend",
)
_EXCEPTIONS = ("run.seed", "checkpoint.init_from", "eval.batches")  # the last changes what the validation loss means


def is_incidental(key: str) -> bool:
    return (key.startswith(_SECTIONS) or key in _KEYS) and key not in _EXCEPTIONS
