"""Runs the real command line, with a time limit."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def attnres(
    words: Sequence[str], ranks: int = 1, seconds: int = 150, module: str = "attnres_train"
) -> tuple[bool, str]:
    """Whether the command succeeded, and all that it printed."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", module, *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun passes this on to its ranks, which it could not do if killed
            return False, f"{job.communicate()[0]}\nStopped after {seconds} s."
    return job.returncode == 0, output


def output_of(words: str) -> str:
    """Of a command that must succeed."""
    succeeded, output = attnres(words.split())
    if not succeeded:
        raise RuntimeError(f"attnres {words} failed:\n{output[-6000:]}")
    return output


def metrics_of(run: Path) -> list[dict[str, float]]:
    """A row a step: after a restart, its last."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return list({row["step"]: row for row in rows}.values())
