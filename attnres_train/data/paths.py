"""From an entry of `data.paths` to files. Quick, so that it can run before the slow imports."""

import glob
from pathlib import Path

from attnres_parallel.runtime.errors import require


def find_prefixes(key: str, entry: str) -> list[str]:
    prefixes = [entry]
    if glob.has_magic(entry) and not Path(f"{entry}.idx").exists():
        found = (path for ending in (".bin", ".idx") for path in glob.glob(entry + ending, recursive=True))  # noqa: PTH207
        prefixes = sorted({path[:-4] for path in found}) or prefixes
    for prefix in prefixes:
        advice = f"Correct the prefix, or make the files with: attnres prepare INPUT --out {prefix}"
        if prefix.endswith((".bin", ".idx")):
            advice = f"Leave out the ending: {prefix[:-4]}"
        for path in (f"{prefix}.bin", f"{prefix}.idx"):
            require(Path(path).is_file(), f"{key} names {entry}, but {path} does not exist. {advice}")
    return prefixes
