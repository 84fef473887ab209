"""Checks the release of a package whose internals we rely on, without importing it."""

import re
from importlib import metadata

from attnres_parallel.errors import InputError, require

Release = tuple[int, ...]

# `make install-check` trains with both. 2.16 lacks torch.jit.script, which megatron-core 0.16.1 needs to import.
OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 14)


def require_torch() -> None:
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST_TORCH, NEWEST_TORCH))
    needs = f"attnres-train needs torch {oldest} to {newest}"
    require_release("torch", OLDEST_TORCH, NEWEST_TORCH, needs, f"Run: pip install 'torch=={newest}.*'")


def require_release(package: str, oldest: Release, newest: Release, needs: str, way_out: str) -> None:
    """A `newest` of (2, 21) takes any 2.21.x. `needs` begins the message, and names these releases."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{needs}, which is not installed. {way_out}") from None
    release = tuple(map(int, re.findall(r"\d+", version)))
    require(oldest <= release and release[: len(newest)] <= newest, f"{needs}, not {version}. {way_out}")
