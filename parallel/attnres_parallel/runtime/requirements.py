"""Checks the release of a package whose internals we rely on, without importing it."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from attnres_parallel.runtime.errors import InputError, require

# `make install-check` trains with both ends.
TORCH_RELEASES = ">=2.11,<2.17"


def require_torch() -> None:
    require_release("attnres-train", "torch", TORCH_RELEASES, f"Run: pip install 'torch{TORCH_RELEASES}'")


def require_megatron() -> None:
    """Older releases need torch.jit.script, which torch 2.16 lacks."""
    require_torch()
    if Version(metadata.version("torch")).release >= (2, 16):
        way_out = "That needs Python 3.12. Or run: pip install 'torch<2.16'"
        require_release("With torch 2.16, attnres-train", "megatron-core", ">=0.21", way_out)


def require_release(user: str, package: str, releases: str, way_out: str) -> None:
    """A vendor's build, such as 2.11.0a0+abc, counts as its release."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{user} needs {package} {releases}, which is not installed. {way_out}") from None
    is_admitted = Version(version).base_version in SpecifierSet(releases)
    require(is_admitted, f"{user} needs {package} {releases}, not {version}. {way_out}")
