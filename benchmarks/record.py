"""A benchmark's results as JSON, with what they were measured on."""

import json
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
_PACKAGES = {"triton", "megatron-core", "fla-core", "liger-kernel", "transformers", "torchtitan", "transformer-engine"}
_PACKAGES |= {"flash-attn-res", "fast-attnres"}


def write_record(name: str, results: dict[str, Any], device: torch.device, out: Path | None) -> Path:
    """Into `out`, by default runs/benchmarks/NAME.json. It may be called again as results come in."""
    record = {
        "benchmark": name,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "processor": _processor(),
        "commit": _commit(),
        "versions": versions(),
        "results": results,
    }
    path = out or Path("runs", "benchmarks", f"{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")
    return path


def versions() -> dict[str, str | None]:
    installed = {(package.name or "").lower().replace("_", "-"): package.version for package in distributions()}
    own = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    return own | {package: installed[package] for package in sorted(_PACKAGES & installed.keys())}


def _processor() -> str:
    """`platform` knows only the architecture on Linux."""
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return str(names[0]) if names else platform.machine()


def _commit() -> str | None:
    """None in a copy without git's history."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
