"""Checks the release of an optional package whose internals we rely on, without importing it."""

import re
from importlib import metadata

from attnres_parallel.errors import InputError, require

Release = tuple[int, ...]


def require_release(package: str, oldest: Release, newest: Release, needs: str, way_out: str) -> None:
    """A `newest` of (2, 21) takes any 2.21.x. `needs` begins the message, and names these releases."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{needs}, which is not installed. {way_out}") from None
    release = tuple(map(int, re.findall(r"\d+", version)))
    require(oldest <= release and release[: len(newest)] <= newest, f"{needs}, not {version}. {way_out}")
