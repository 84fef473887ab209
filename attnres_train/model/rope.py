"""The frequencies of rotary positions, and the ways of stretching them to longer contexts."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import Count, Positive, Range, build
from attnres_train.files.settings import Settings

_STRETCH = ("factor", "original_max_position_embeddings")
SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_STRETCH, "beta_slow", "beta_fast", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
}


@dataclass(frozen=True)
class RopeScaling:
    """The section `model.rope_scaling`. Its keys have the names and meanings that transformers gives them."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """How rotary positions are stretched: not at all, evenly, as in Llama 3, or by YaRN."""
    factor: Annotated[float, Range(1)] = 1.0
    """How many times longer the context becomes."""
    original_max_position_embeddings: Count | None = None
    """The length of the context before it was stretched, which `llama3` and `yarn` need."""
    low_freq_factor: Positive = 1.0
    """With `llama3`, channels that turn fewer times than this within that length are stretched in full."""
    high_freq_factor: Positive = 4.0
    """With `llama3`, channels that turn more times than this stay as they are."""
    beta_slow: Positive = 1.0
    """With `yarn`, channels that turn fewer times than this are stretched in full."""
    beta_fast: Positive = 32.0
    """With `yarn`, channels that turn more times than this stay as they are."""
    truncate: bool = True
    """With `yarn`, round those two bounds outwards to whole channels."""
    attention_factor: Positive | None = None
    """With `yarn`, a factor on the rotated queries and keys. By default it is m(1), or m(`mscale`) /
    m(`mscale_all_dim`) if both are set, where m(x) = 1 + 0.1 x ln(`factor`)."""
    mscale: Positive | None = None
    """DeepSeek's coefficient for the rotated channels, in `attention_factor`."""
    mscale_all_dim: Positive | None = None
    """DeepSeek's coefficient for all channels: with `yarn`, MLA's logits are multiplied by the square of its m."""

    def __post_init__(self) -> None:
        require(
            self.rope_type != "default" or self.factor == 1,
            f"model.rope_scaling.factor={self.factor} needs a model.rope_scaling.rope_type: linear, llama3 or yarn.",
        )
        require(
            self.rope_type in ("default", "linear") or self.original_max_position_embeddings,
            f"model.rope_scaling.rope_type={self.rope_type} needs model.rope_scaling.original_max_position_embeddings, "
            "the length that the model was trained at. Set it.",
        )
        require(
            self.low_freq_factor < self.high_freq_factor,
            "model.rope_scaling.low_freq_factor must lie below high_freq_factor.",
        )
        require(self.beta_slow <= self.beta_fast, "model.rope_scaling.beta_slow must not lie above beta_fast.")

    @property
    def amplitude(self) -> float:
        """The factor on the rotated channels."""
        if self.rope_type != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self._growth(self.mscale) / self._growth(self.mscale_all_dim)
        return self.attention_factor or self._growth(1)

    @property
    def mla_logit_factor(self) -> float:
        return self._growth(self.mscale_all_dim or 0) ** 2 if self.rope_type == "yarn" else 1.0

    def _growth(self, coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(self.factor)


class Rope(NamedTuple):
    """All that decides the angles."""

    base: float
    scaling: RopeScaling

    def slowdown(self, pair: int, width: int) -> float:
        """The factor on the frequency of one pair of channels, of `width` rotated ones."""
        stretched = min(1.0, max(0.0, self._stretched_share(pair, width)))
        return 1 - stretched + stretched / self.scaling.factor

    def _stretched_share(self, pair: int, width: int) -> float:
        scaling = self.scaling
        if scaling.rope_type in ("default", "linear"):
            return float(scaling.rope_type == "linear")
        first_turns = (scaling.original_max_position_embeddings or 0) / (2 * math.pi)
        if scaling.rope_type == "llama3":
            turns = first_turns * self.base ** (-2 * pair / width)
            return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
        low, high = (width / 2 * math.log(first_turns / n, self.base) for n in (scaling.beta_fast, scaling.beta_slow))
        if scaling.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        return (pair - low) / (min(high, width - 1) - low or 1e-3)


def scaling_settings(scaling: RopeScaling) -> dict[str, Any] | None:
    """As config.json has them: only the keys that its type takes."""
    keys = ("rope_type", *SCALING_KEYS[scaling.rope_type])
    return (
        {key: value for key, value in vars(scaling).items() if key in keys and value is not None} if keys[1:] else None
    )


def read_scaling(settings: Settings, section: str, length: int | None = None) -> dict[str, Any]:
    """Our keys, from a section of config.json. `length` stands in for a missing original one."""
    given = settings.section(section)
    type_key = "rope_type" if "rope_type" in given else "type"
    kind = given.get(type_key, "default")
    settings.require_supported(f"{section}.{type_key}", kind in list(SCALING_KEYS), f"one of {', '.join(SCALING_KEYS)}")
    for key, value in given.items():
        is_idle = key in ("rope_type", "type", "rope_theta") or (key, value) == ("partial_rotary_factor", 1)
        settings.require_supported(f"{section}.{key}", is_idle or key in SCALING_KEYS[kind], f"no such key with {kind}")
    values = {key: given[key] for key in SCALING_KEYS[kind] if given.get(key) or given.get(key) is False}
    if "original_max_position_embeddings" in SCALING_KEYS[kind]:
        values.setdefault("original_max_position_embeddings", length)
    if kind != "default":
        values["factor"] = settings.number(f"{section}.factor", kind=float)
    try:
        scaling = build(RopeScaling, values | {"rope_type": kind})
    except InputError as error:
        raise InputError(f"In {section} of {settings.path}, {error}") from None
    return {f"rope_scaling.{key}": value for key, value in vars(scaling).items()}


def export_rope(rope: Rope) -> dict[str, Any]:
    """Returns the keys of config.json for an export with our own code. transformers would rewrite a key of its own."""
    scaling = scaling_settings(rope.scaling)
    return {"rope_base": rope.base} | ({"rope_extension": scaling} if scaling else {})


def import_rope(settings: Settings) -> dict[str, Any]:
    return {"rope_base": settings.number("rope_base", kind=float)} | read_scaling(settings, "rope_extension")
