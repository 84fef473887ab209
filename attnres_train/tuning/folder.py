"""The folder of a search: `trials.json`, `config.yaml` and `cluster.json`. Each is whole whenever the search ends."""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_text, require_format, require_writable, try_to_lock, writing
from attnres_train.tuning.verdicts import Trial

FORMAT_VERSION = 1
_OUTPUTS = ("config.yaml", "cluster.json")


class SearchFolder:
    """Holds the trials of one search, which `identity` names. It replaces only files that this search wrote."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self.trials: list[Trial] = []
        self.machines: dict[str, Any] | None = None  # what the probes measured
        self._identity = identity
        self._checksums: dict[str, list[int]] = {}  # a file's last two, since it and this record are written in turn
        if (path / "trials.json").exists():
            self._read()
        for name in _OUTPUTS:
            require(
                not (path / name).exists() or zlib.crc32((path / name).read_bytes()) in self._checksums.get(name, ()),
                f"{path / name} is not from this search, or has been changed, and would be overwritten. Move it, or "
                "choose another --out.",
            )

    def save(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "trials": [_finite(asdict(trial)) for trial in self.trials],
            "search": self._identity,
            "machines": self.machines,
            "crc32": self._checksums,
        }
        replace_text(self.path / "trials.json", json.dumps(record, indent=1) + "\n")

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        present = [zlib.crc32(path.read_bytes())] if path.exists() else []
        require(
            set(present) <= set(self._checksums.get(name, ())),
            f"{path} has been changed during the search, and would be overwritten. Move it, and start again.",
        )
        self._checksums[name] = [*present, zlib.crc32(text.encode())]
        self.save()
        replace_text(path, text)

    def _read(self) -> None:
        path = self.path / "trials.json"
        try:
            record = json.loads(path.read_bytes())
            require_format(path, record["format_version"], FORMAT_VERSION)
            differing = [key for key, value in self._identity.items() if record["search"].get(key) != value]
            self.trials = [Trial(**trial) for trial in record["trials"]]
            self.machines = record["machines"]
            self._checksums = record["crc32"]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not the record of a search. Move it, or choose another --out.") from None
        if differing:
            raise InputError(f"{self.path} holds a search with another {differing[0]}. Choose another --out.")


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    require_writable(path, f"--out {path}")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("ab")
    with lock:
        require(try_to_lock(lock), f"another search is writing {path}. Wait for it, or choose another --out.")
        yield


def _finite(trial: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return trial | {key: [x if math.isfinite(x) else None for x in trial[key]] for key in ("losses", "grad_norms")}
