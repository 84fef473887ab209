"""What a plan rests on, and which of a configuration's keys it does not see."""

from typing import Any

from attnres_train.config.typed import as_plain, flatten
from attnres_train.planning.setup import Setup
from attnres_train.planning.stage_keys import as_overrides
from attnres_train.schema.config import Config

# They change a real step's time and not the simulated one. The assumed speeds are those of a run with these values.
_UNSEEN: dict[str, Any] = {
    "model.fp8": None,
    "model.backend": "torch",
    "optim.qk_clip": None,
    "optim._target_": None,
    "data.separate_documents": False,
    "residual.kernels": "auto",
    "train.compile": None,
    "train.fast_paths": None,
}


def unseen_keys(config: Config, device_type: str) -> tuple[str, ...]:
    """Returns those keys as `key=value`, with the values that take effect on that device."""
    values = flatten(as_plain(config)) | {
        "train.compile": config.train.compiles_on(device_type),
        "train.fast_paths": sorted(config.fast_paths_on(device_type)),
    }
    return _as_words(values)


def not_modelled(setup: Setup) -> list[str]:
    """Returns the keys as `key=value`. Measured speeds have seen the values of the step that they were fitted to."""
    config = setup.config
    if setup.fit:
        given, seen = unseen_keys(config, setup.device_type), setup.fit.keys
    else:
        given, seen = _as_words(flatten(as_plain(config))), _as_words(_UNSEEN)
    words = [word for word in given if word not in seen]
    if config.residual.name != "prenorm" and not setup.pipeline.scheme.is_two_phase:
        words.append(f"residual.name={config.residual.name}")  # its residual path is counted as PreNorm's
    return words


def _as_words(values: dict[str, Any]) -> tuple[str, ...]:
    values = values | {
        "data.separate_documents": bool(values["data.separate_documents"])
    }  # without data, null is false
    return tuple(as_overrides({key: values[key]}) for key in _UNSEEN)
