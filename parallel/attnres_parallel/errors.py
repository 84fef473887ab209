"""Failures that a user can act on. The command line prints them without a traceback."""


class InputError(Exception):
    """A setting or file is wrong. The message names it, its value, the rule and a way out."""


class RunError(Exception):
    """The input was valid, but the run cannot go on: a full disk, say."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
