"""`attnres prepare` against its tokenizer's own batch call: `python -m benchmarks.prepare_speed [TOKENIZER]`.

The text is the standard library's source, repeated. Timing `prepare` at two sizes tells its start-up from its speed.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

MEGABYTES, ROUNDS = (10, 100), 3
DOCUMENT_CHARACTERS, BATCH = 4000, 1000


def main() -> None:
    from transformers import AutoTokenizer

    name = next(iter(sys.argv[1:]), "openai-community/gpt2")
    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    text = "".join(path.read_text(errors="ignore") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    documents = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    small, large = (
        [documents[i % len(documents)] for i in range(mb * 10**6 // DOCUMENT_CHARACTERS)] for mb in MEGABYTES
    )
    rounds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for first in range(0, len(large), BATCH):
            tokenizer.encode_batch_fast(large[first : first + BATCH], add_special_tokens=False)
        rounds.append((time.perf_counter() - started, *_prepare(small, name), *_prepare(large, name)))
        print(
            "tokenizer {:.1f} s; prepare {:.1f} s and {:.0f} MiB, then {:.1f} s and {:.0f} MiB".format(*rounds[-1]),
            flush=True,
        )
    # Other load on the machine can only add time, so the fastest round of each counts.
    alone, short, _, long, _ = map(min, zip(*rounds, strict=True))
    steady = (long - short) * MEGABYTES[1] / (MEGABYTES[1] - MEGABYTES[0])
    print(f"{MEGABYTES[1]} MB on {len(os.sched_getaffinity(0))} cores, against the tokenizer's own speed:")
    print(f"{alone / long:.0%} as a whole command, {alone / steady:.0%} without its {long - steady:.1f} s of start-up")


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
