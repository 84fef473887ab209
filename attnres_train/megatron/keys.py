"""How a sharded checkpoint records its AttnRes settings. Nothing here imports megatron-core.

They are in the key of the last norm's gain. So a model with other settings, or without AttnRes, lacks that tensor, and
cannot load the checkpoint even where this package is not installed.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

PLAIN_KEY = "decoder.final_layernorm.weight"
DEPTH_PREFIX = "decoder.attnres."
DEFAULT_ROPE_FACTOR = 8.0  # `GPTModel`'s, which it keeps under a script that does not pass --rope-scaling-factor on
_KEY = re.compile(r"decoder\.attnres\.block_size=(\d+),eps=([\d.e+-]+),like_sum=([01])\.final_norm")


class StoredSettings(NamedTuple):
    """What the weights of a model with AttnRes depend on."""

    block_size: int
    eps: float
    like_sum: bool

    @property
    def key(self) -> str:
        return f"{DEPTH_PREFIX}block_size={self.block_size},eps={self.eps!r},like_sum={self.like_sum:d}.final_norm"


def settings_in(keys: Iterable[str]) -> StoredSettings | None:
    """Returns None for PreNorm, and for a checkpoint of release 0.2."""
    found = next(filter(None, map(_KEY.fullmatch, keys)), None)
    return StoredSettings(int(found[1]), float(found[2]), found[3] == "1") if found else None
