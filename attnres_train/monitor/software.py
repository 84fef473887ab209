"""Which code a start of a run has used."""

import json
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.world import world_size
from attnres_train.version import __version__

_ROOT = Path(__file__).parents[2]


def this_start() -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": __version__,  # an editable install's metadata may be stale
        "commit": _commit(),
        "torch": version("torch"),
        "ranks": world_size(),
    }


def _commit() -> str | None:
    """Of the clone that the package runs from, with `-dirty` if it has changes, or of the one that pip installed."""
    if (_ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(_ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    with suppress(PackageNotFoundError, ValueError, KeyError):
        return str(
            json.loads(distribution("attnres-train").read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
        )
    return None
