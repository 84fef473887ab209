"""What a key's annotation says about it, beside its type.

A section's traits hold for each of its keys, unless the key has another of the same class. `schema/keys.py` looks
them up, and has the defaults.
"""

from dataclasses import dataclass
from enum import Enum, Flag, auto


class Affects(Enum):
    """What another value of the key would change."""

    FUNCTION = auto()  # what given weights compute
    TRAINING = auto()  # what is learned
    VALIDATION = auto()  # what the validation loss means
    NOTHING = auto()  # a non-semantic key, which says how a run is carried out or watched


class MayChange(Flag):
    """When trained weights may go on with another value of the key. What may change within a run may in a new one."""

    NEVER = 0
    IN_NEW_RUN = 1  # with `checkpoint.init_from`
    ON_RESUME = IN_NEW_RUN | 2
    IN_STAGE = IN_NEW_RUN | 4
    ANY_TIME = ON_RESUME | IN_STAGE


class History(Enum):
    """How the section `history` treats a semantic key."""

    CHECKED = auto()  # another value drops the history
    UNCHECKED = auto()  # the run may be repeated with another value
    TIMELESS = auto()  # the value describes the whole run already, so earlier ones are not recorded


@dataclass(frozen=True)
class OfKeys:
    """A trait for some keys of a section whose class lies in `attnres_parallel`, and so cannot name it."""

    names: tuple[str, ...]
    trait: Enum
