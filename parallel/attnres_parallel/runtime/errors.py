"""Failures that a user can act on. The command line prints them without a traceback."""


class InputError(Exception):
    """A setting or file is wrong. The message names it, its value, the rule and a way out."""


class RunError(Exception):
    """The input was valid, but the run cannot go on: a full disk, say."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


class SettingError(InputError):
    """For checks that `train` shares with commands that have flags. The message writes each key as {its_name}."""

    def __init__(self, template: str, **settings: str) -> None:
        super().__init__(template.format(**settings))
        self._template = template
        self._settings = settings

    def naming(self, **settings: str) -> InputError:
        """Returns this error with other words for some of the settings."""
        return InputError(self._template.format(**self._settings | settings))


# `extra=` for a warning that every rank logs alike, so that only the first prints it.
ON_ALL_RANKS = {"is_on_all_ranks": True}


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a bare RuntimeError, so only its text can tell."""
    return type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator: can't allocate memory" in str(error)
