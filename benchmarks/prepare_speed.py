"""`attnres prepare` against its tokenizer's own batch call: `python -m benchmarks.prepare_speed [TOKENIZER]`.

The text is the standard library's source, repeated. `prepare` is timed as a whole command, start-up included.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

MEGABYTES = (20, 200)
DOCUMENT_CHARACTERS, BATCH = 4000, 1000


def main() -> None:
    from transformers import AutoTokenizer

    name = next(iter(sys.argv[1:]), "openai-community/gpt2")
    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    text = "".join(path.read_text(errors="ignore") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    documents = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    for megabytes in MEGABYTES:
        corpus = [documents[i % len(documents)] for i in range(megabytes * 10**6 // DOCUMENT_CHARACTERS)]
        started = time.perf_counter()
        for first in range(0, len(corpus), BATCH):
            tokenizer.encode_batch_fast(corpus[first : first + BATCH], add_special_tokens=False)
        alone = time.perf_counter() - started
        seconds, mebibytes = _prepare(corpus, name)
        print(
            f"{megabytes} MB on {len(os.sched_getaffinity(0))} cores: tokenizer {alone:.1f} s, prepare {seconds:.1f} s "
            f"({alone / seconds:.0%} of its speed), largest process {mebibytes:.0f} MiB",
            flush=True,
        )


def _prepare(corpus: list[str], tokenizer: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "text.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": document}) + "\n" for document in corpus)
        command = [sys.executable, "-m", "attnres_train", "prepare", file.name, "--out", f"{folder}/out"]
        # A child starts with its parent's peak memory, so a small process in between does the measuring.
        measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", measure, *command, "--tokenizer", tokenizer], capture_output=True, check=True
        )
        return time.perf_counter() - started, int(done.stdout) / 1024


if __name__ == "__main__":
    main()
