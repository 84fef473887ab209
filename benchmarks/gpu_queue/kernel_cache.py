"""Compiled kernels, which outlast a piece on its machine, and can travel to the next machine in a few small files."""

import io
import os
import tarfile
from pathlib import Path

from backports import zstd

PARTS = "kernels.tar.zst.*"
_PART_BYTES = 15 * 2**20
_MOST_PARTS = 2
_TRAVELLING = ("triton", "warmed")  # Inductor's own cache is large, and its kernels are in Triton's too


class KernelCache:
    """Triton's and Inductor's caches, and the names of the warm-ups that have filled them."""

    def __init__(self, folder: Path, source: str) -> None:
        self._folder = folder
        self._warmed = folder / "warmed" / source

    def use(self) -> None:
        """For the processes that this one starts."""
        os.environ["TRITON_CACHE_DIR"] = str(self._folder / "triton")
        os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder / "inductor")

    def warmed(self) -> list[str]:
        return self._warmed.read_text().splitlines() if self._warmed.exists() else []

    def note_warmed(self, job: str) -> None:
        self._warmed.parent.mkdir(parents=True, exist_ok=True)
        with self._warmed.open("a") as names:
            print(job, file=names)

    def pack(self, out: Path) -> bool:
        """False if they are too large to travel."""
        buffer = io.BytesIO()
        # A long window, since the variants of a kernel are much alike.
        parameter = zstd.CompressionParameter
        options: dict[int, int] = {parameter.compression_level: 6, parameter.window_log: 27}
        options[parameter.enable_long_distance_matching] = 1
        with zstd.open(buffer, "wb", options=options) as stream, tarfile.open(fileobj=stream, mode="w|") as archive:
            for name in _TRAVELLING:
                if (self._folder / name).exists():
                    archive.add(self._folder / name, name)
        packed = buffer.getvalue()
        if len(packed) > _MOST_PARTS * _PART_BYTES:
            return False
        for part in out.glob(PARTS):
            part.unlink()
        for number, start in enumerate(range(0, len(packed), _PART_BYTES)):
            (out / PARTS.replace("*", str(number))).write_bytes(packed[start : start + _PART_BYTES])
        return True

    def unpack(self, kit: Path) -> None:
        """On a machine that has none yet."""
        parts = sorted(kit.glob(PARTS))
        if parts and not self._folder.exists():
            packed = io.BytesIO(b"".join(part.read_bytes() for part in parts))
            with zstd.open(packed) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(self._folder, filter="data")
