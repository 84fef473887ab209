"""The speed of decoding one sequence on one CPU thread: llama.cpp beside `attnres generate`.

It needs `make .venv/llama.cpp/built`. Times are this process's CPU time, so other jobs on the machine matter little.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from attnres_parallel.params.sharding import Shard
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest, write_shards
from attnres_train.checkpoint.trained import Trained
from attnres_train.config.typed import as_plain
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface.names import entries
from attnres_train.inference.generation import Generator, Request
from attnres_train.inference.launch import for_this_machine, join_ranks
from attnres_train.inference.model import Model
from attnres_train.inference.sampling import Sampling
from attnres_train.loading import load_config
from attnres_train.serving.export import export

MODEL = (
    "model=tiny_hybrid model.layers=12 model.hidden=512 model.heads=8 model.head_dim=64 model.mla.kv_rank=128 "
    "model.mla.shared_key_dim=32 model.mlp_hidden=1536 model.moe.experts=16 model.moe.expert_hidden=256 "
    "model.vocab_size=8192 model.norm_eps=1e-6 residual.block_size=4 train.seq_len=256"
)
PROMPT = list(b"The quick brown fox jumps over the lazy dog, and then it sleeps.")
NEW_TOKENS, ROUNDS = 32, 3


def write_checkpoint(folder: Path) -> int:
    """The weights are random, which changes no cost. Returns their number."""
    config = load_config(MODEL.split())
    parts = [part for entry in entries(config.model, with_depth=True, with_head=True) for part in entry.parts.items()]
    torch.manual_seed(0)
    shards = [
        Shard(name, shape, (0,) * len(shape), 0.02 * torch.randn(shape) + name.endswith("norm"))
        for name, shape in parts
    ]
    manifest = Manifest(Progress(), as_plain(config), [], [])
    replace(manifest, chunks=write_shards(folder / "rank_00000.safetensors", shards)).write(folder)
    return sum(shard.values.numel() for shard in shards)


def tokens_per_second(tokens: Iterator[object]) -> float:
    next(tokens)  # the prompt's pass
    started = time.process_time()
    count = len(list(islice(tokens, NEW_TOKENS)))
    return count / (time.process_time() - started)


def report(name: str, speeds: list[float]) -> None:
    print(f"{name}: {statistics.median(speeds):.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})")


def measure_ours(trained: Trained) -> None:
    config = for_this_machine(trained.config, "cpu", "float32")
    request = Request(PROMPT, 1 + NEW_TOKENS, 0, Sampling(0.0, None, 1.0, 0))
    with join_ranks(config, 1, 600) as groups:
        generator = Generator(Model.load(trained, config, groups)[0], load_tokenizer("bytes"), len(PROMPT))
        report("attnres generate, float32", [tokens_per_second(generator.stream([request])) for _ in range(ROUNDS)])


def measure_llama_cpp(trained: Trained, dtype: str, out: Path) -> None:
    import llama_cpp

    export(trained, out, "llama.cpp", dtype, "bytes")
    model = llama_cpp.Llama(str(out / "model.gguf"), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    speeds = []
    for _ in range(ROUNDS):
        model.reset()
        speeds.append(tokens_per_second(model.generate(PROMPT, temp=0)))
    report(f"llama.cpp, {dtype}", speeds)


def main() -> None:
    build = Path(sys.prefix, "llama.cpp")
    os.environ["LLAMA_CPP_LIB_PATH"] = str(build / "build" / "bin")
    sys.path.append(str(build))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as checkpoint, tempfile.TemporaryDirectory() as out:
        print(f"{write_checkpoint(Path(checkpoint)):,} parameters")
        trained = Trained.at(checkpoint)
        measure_ours(trained)
        for dtype in ("float32", "bfloat16", "q8_0"):
            measure_llama_cpp(trained, dtype, Path(out, dtype))


if __name__ == "__main__":
    main()
