"""Peak memory of `attnres export`, against the size of a shard. It needs 5 GB under the temporary folder."""

import multiprocessing
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from attnres_parallel.params.sharding import Shard
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest, write_shards
from attnres_train.checkpoint.trained import Trained
from attnres_train.config.typed import as_plain
from attnres_train.huggingface import export as writer
from attnres_train.huggingface.names import entries
from attnres_train.loading import load_config
from attnres_train.serving.export import export

MODEL = "model=paper_48b model.layers=4 model.moe.experts=12 model.vocab_size=8192"
RANKS = 16


def write_checkpoint(folder: Path) -> int:
    """Returns its bytes."""
    config = load_config(MODEL.split())
    parts = [part for entry in entries(config.model, with_depth=True, with_head=True) for part in entry.parts.items()]
    manifest = Manifest(Progress(), as_plain(config), [], [])
    for rank in range(RANKS):
        shards = [Shard(name, shape, (0,) * len(shape), torch.ones(shape)) for name, shape in parts[rank::RANKS]]
        chunks = write_shards(folder / f"rank_{rank:05d}.safetensors", shards)
        manifest = replace(manifest, chunks=manifest.chunks + chunks)
    manifest.write(folder)
    return sum(path.stat().st_size for path in folder.iterdir())


def resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(checkpoint: Path, engine: str, shard_bytes: int) -> None:
    writer.SHARD_BYTES, before, started = shard_bytes, resident("VmRSS"), time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        export(Trained.at(str(checkpoint)), Path(out), engine, "float32", "bytes")
    growth, seconds = resident("VmHWM") - before, time.monotonic() - started
    files = "one GGUF file" if engine == "llama.cpp" else f"shards of {shard_bytes / 1e6:.0f} MB"
    print(f"{files}: the peak is {growth / 1e6:.0f} MB above the start; {seconds:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as checkpoint:
        print(f"checkpoint: {write_checkpoint(Path(checkpoint)) / 1e6:.0f} MB")
        for case in [("transformers", 200 * 10**6), ("transformers", 400 * 10**6), ("llama.cpp", 0)]:
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(Path(checkpoint), *case))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
