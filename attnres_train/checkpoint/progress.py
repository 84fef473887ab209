"""The state of a run, apart from its tensors. Its fields are part of the checkpoint format."""

from dataclasses import dataclass, field, replace
from typing import Any

from attnres_train.data.position import DataPosition, Split, Splits


@dataclass
class Progress:
    """How far a run has come. With the tensors, this is all that a resumed run needs: nothing is random."""

    step: int = 0
    tokens: int = 0
    updates: int = 0  # steps that were not skipped
    skipped_in_a_row: int = 0
    recent_losses: list[float] = field(default_factory=list)  # of the steps that were applied
    recent_mixtures: list[dict[str, float]] = field(default_factory=list)  # of the last of those: `LoadedBatch.mixture`
    data: DataPosition = field(default_factory=DataPosition)
    seconds: float = field(default=0.0, compare=False)  # in steps, without what the callbacks took
    flops: float = field(default=0.0, compare=False)  # release 0.1 stored none
    # The tokens, flops and seconds behind the weights of `checkpoint.init_from`, if they are known.
    inherited: dict[str, float] | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)  # the state of each of `callbacks`
    splits: Splits = field(default_factory=dict)  # as of the checkpoint. Format version 1 stored none
    # The same in all checkpoints whose weights grew out of one start. Format version 1 stored none.
    ancestor: str = field(default="", compare=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        splits = {file: Split(*split) for file, split in stored["splits"].items()}
        return replace(cls(**stored), data=DataPosition.from_json(stored["data"]), splits=splits)

    @classmethod
    def from_version_1(cls, stored: dict[str, Any], first_length: int) -> "Progress":
        return replace(cls(**stored), data=DataPosition.from_version_1(stored["data"], first_length))
