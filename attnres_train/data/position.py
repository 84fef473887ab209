"""How far a run has read its data. The fields are part of the checkpoint format."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DataPosition:
    """The data loader's state."""

    samples: int = 0  # drawn so far, from all sources
    drawn: dict[str, int] = field(default_factory=dict)  # from each source that the run has ever had, by its key
    shares: dict[str, float] = field(default_factory=dict)  # of the sources in the last batch
    skipped: list[list[int]] = field(default_factory=list)  # the windows of `data.skip_steps` that were left out
