from dataclasses import dataclass, field


@dataclass
class Progress:
    """How far a run has come. With the tensors, this is all that a resumed run needs: nothing is random."""

    step: int = 0
    samples: int = 0  # the position in the order of samples
    tokens: int = 0
    updates: int = 0  # steps that were not skipped
    skipped_in_a_row: int = 0
    seconds: float = field(default=0.0, compare=False)  # in steps, without what the callbacks took
