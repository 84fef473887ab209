"""The kinds of parameter, each of which the optimizer treats in its own way."""

from enum import Enum


class Role(Enum):
    """What the optimizer should make of a tensor."""

    MATRIX = "matrix"  # a linear map between hidden spaces; Muon orthogonalises it whole
    TABLE = "table"  # one row for each token, expert or gate
    SMALL = "small"  # gains, biases and short convolutions, which must not decay
    QUERY = "query"  # like SMALL, with a learning rate of its own

    @property
    def decays(self) -> bool:
        return self in (Role.MATRIX, Role.TABLE)
