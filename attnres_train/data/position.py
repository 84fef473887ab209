"""How far a run has read its data, and which tokens it has held out. The fields are part of the checkpoint format."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Order(NamedTuple):
    """A place in one order of a source's tokens. `data/tape.py` explains the order."""

    block: int
    grain: int
    epoch: int
    offset: int  # the tokens before this place have been drawn


@dataclass(frozen=True)
class DataPosition:
    """The data loader's state."""

    samples: int = 0  # drawn so far, from all sources
    tokens: dict[str, int] = field(default_factory=dict)  # from each source that the run has ever had, by its key
    # By key, the orders of the source's present epoch. It follows the last, and leaves out what the others have given.
    orders: dict[str, list[Order]] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)  # of the sources in the last batch
    skipped: list[list[int]] = field(default_factory=list)  # the windows of `data.skip_steps` that were left out

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataPosition":
        orders = {key: [Order(*order) for order in stored_orders] for key, stored_orders in stored["orders"].items()}
        return replace(cls(**stored), orders=orders)

    @classmethod
    def from_version_1(cls, stored: dict[str, Any], first_length: int) -> "DataPosition":
        """That counted samples, and those of each later length apart, as KEY@LENGTH. Each length had its own order."""
        tokens: dict[str, int] = {}
        orders: dict[str, list[Order]] = {}
        for counter, samples in stored["drawn"].items():
            key, _, suffix = counter.partition("@")
            length = int(suffix or first_length)
            tokens[key] = tokens.get(key, 0) + samples * length
            orders.setdefault(key, []).append(Order(length, length, 0, samples * length))
        return cls(stored["samples"], tokens, orders, stored["shares"], stored["skipped"])


class Split(NamedTuple):
    """How a run and the runs that its weights come from have used one file."""

    trained: int  # the tokens before this one may have been trained on
    held: int  # the tokens from this one on have been held out

    def joined(self, other: "Split") -> "Split":
        trained = max(self.trained, other.trained)
        return Split(trained, max(trained, min(self.held, other.held)))


Splits = dict[str, Split]  # by `file_identity`


def joined_splits(*all_splits: Splits) -> Splits:
    result: Splits = {}
    for splits in all_splits:
        result |= {file: split.joined(result.get(file, split)) for file, split in splits.items()}
    return result
