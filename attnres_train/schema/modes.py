"""Keys that count only under some value of another key, and that a user would otherwise set in vain."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from attnres_train.config.typed import defaults, flatten
from attnres_train.model.rope import SCALING_KEYS
from attnres_train.schema.config import Config


class _Mode(NamedTuple):
    """What a key depends on."""

    switches: tuple[str, ...]  # the keys that turn it on or off
    is_on: Callable[[Config], object]
    advice: str


def _by_value(switch: str, values: Sequence[str]) -> _Mode:
    return _Mode((switch,), lambda config: attrgetter(switch)(config) in values, f"Set {switch}={' or '.join(values)}")


def _of_optimizers(key: str, names: Sequence[str]) -> _Mode:
    return _Mode(
        ("optim.name", "optim._target_"),
        lambda config: config.optim.name in names,
        f"Set optim={' or '.join(names)}, give it to a class of your own as optim.arguments.{key}",
    )


def _of_attention(kind: str) -> _Mode:
    switches = ("model.attention", "model.last_attention", "model.layers")
    return _Mode(switches, lambda config: kind in config.model.kinds, f"Put {kind} into model.attention")


_MODES = {
    **{f"optim.{key}": _by_value("optim.schedule", ["wsd"]) for key in ("decay_fraction", "decay_shape")},
    "optim.momentum": _of_optimizers("momentum", ["muon"]),
    "optim.muon_per_head": _Mode(
        ("optim.name", "optim._target_"), lambda config: config.optim.name == "muon", "Set optim=muon"
    ),
    **{f"optim.{key}": _of_optimizers(key, ["muon", "adamw"]) for key in ("beta1", "beta2", "eps")},
    **{
        f"model.rope_scaling.{key}": _by_value(
            "model.rope_scaling.rope_type", [kind for kind, keys in SCALING_KEYS.items() if key in keys]
        )
        for keys in SCALING_KEYS.values()
        for key in keys
    },
    "model.swa.window": _of_attention("swa"),
    "model.mla.output_gate": _of_attention("mla"),
    **{f"model.kda.{key}": _of_attention("kda") for key in ("full_rank_gate", "decay_lower_bound")},
    **{f"model.{key}": _by_value("model.activation", ["situ"]) for key in ("situ_beta", "situ_linear_beta")},
    "model.moe.bias_rate": _by_value("model.moe.balancing", ["sign"]),
    "model.moe.latent_norm": _Mode(
        ("model.moe.latent_dim",), lambda config: config.model.moe.latent_dim, "Set model.moe.latent_dim"
    ),
    "model.mtp_weight": _Mode(("model.mtp_layers",), lambda config: config.model.mtp_layers, "Set model.mtp_layers=1"),
}


def idle_keys(stages: Sequence[Config], last_set: Mapping[str, int]) -> dict[str, str]:
    """Returns a complaint for each given key that counts in no stage, unless a later layer has switched it off."""
    usual = flatten(defaults(Config))
    complaints = {}
    for key, mode in _MODES.items():
        if key not in last_set or any(last_set.get(switch, -1) > last_set[key] for switch in mode.switches):
            continue
        values = [value for value in map(attrgetter(key), stages) if value != usual[key]]
        if values and not any(map(mode.is_on, stages)):
            complaints[key] = f"{key}={values[0]} would have no effect. {mode.advice}, or leave it out."
    return complaints
