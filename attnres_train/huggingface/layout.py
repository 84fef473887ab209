"""What sets one engine's folder apart from another's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SHIPPED = Path(__file__).with_name("shipped")
TRANSFORMERS_CODE = tuple(sorted(SHIPPED.glob("*_attnres.py")))


@dataclass(frozen=True)
class FolderLayout:
    """The tensors have the names of the family that its `model_type` names, and otherwise Kimi Linear's."""

    settings: dict[str, Any]  # config.json, without the dtype, the length and the tokens' ids
    code: tuple[Path, ...] = ()  # the files to copy into the folder
    factors: Mapping[str, float] = field(default_factory=dict)  # on our tensors, by the last word of their names
    moe_module: str = "block_sparse_moe"  # as Kimi Linear has it
