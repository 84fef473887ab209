"""Checks the release of a package whose internals we rely on, without importing it."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attnres_parallel.runtime.errors import InputError, require

# `make install-check` trains with both ends. 2.16 lacks torch.jit.script, which megatron-core 0.16.1 needs to import.
TORCH_RELEASES = ">=2.11,<2.15"


def require_torch() -> None:
    require_release("attnres-train", "torch", TORCH_RELEASES, f"Run: pip install 'torch{TORCH_RELEASES}'")


def require_release(user: str, package: str, releases: str, way_out: str) -> None:
    """A vendor's build, such as 2.11.0a0+abc, counts as its release."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{user} needs {package} {releases}, which is not installed. {way_out}") from None
    is_admitted = Version(version).base_version in SpecifierSet(releases)
    require(is_admitted, f"{user} needs {package} {releases}, not {version}. {way_out}")
