"""Kills a 4-rank run again and again, and compares its end with an unbroken run's: `python -m benchmarks.soak`.

Half of the kills are aimed at a save. The ranks run the real command, forked from a process that has done the imports.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from attnres_train.checkpoint.places import newest_first
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main as attnres

RANKS = 4
RUN = (
    "train model.hidden=64 parallel.pp=2 parallel.vpp=2 parallel.ep=2 train.steps=100000 train.seq_len=32 "
    "train.global_batch=8 checkpoint.every=2 checkpoint.keep=1 log.every=1 eval.every=0 diagnostics.every=0 "
    "run.device=cpu wandb.mode=disabled"
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(["attnres_train.training.trainer", "attnres_train.training.sweep"])

    with tempfile.TemporaryDirectory() as name:
        scratch, generator = Path(name), random.Random(args.seed)
        attnres(["prepare", f"{sysconfig.get_path('stdlib')}/[a-c]*.py", "--out", str(scratch / "text")])
        torn = sum(_live_and_die(scratch, kill, generator) for kill in range(1, args.kills + 1))
        end = _newest_step(scratch / "broken") + 5
        for run in ("broken", "unbroken"):
            for process in _start(scratch, run, f"train.stop_at={end}"):
                process.join()
        broken, unbroken = (
            Manifest.read(newest_first(scratch / run / "checkpoints")[0]) for run in ("broken", "unbroken")
        )
    is_equal = broken.progress.step == end and (broken.chunks, broken.progress) == (unbroken.chunks, unbroken.progress)
    print(
        f"{args.kills} kills, {torn} of them within a save. At step {end}: {'bit-equal' if is_equal else 'DIFFERENT'}"
    )
    return int(not is_equal)


def _live_and_die(scratch: Path, kill: int, generator: random.Random) -> bool:
    """Returns whether the kill tore a save."""
    run, log = scratch / "broken", scratch / "broken-0.log"
    newest, old_drafts = _newest_step(run), _drafts(run)
    log.write_text("")
    processes = _start(scratch, "broken")
    try:
        _wait_for(lambda: "after step" in log.read_text() or "new run" in log.read_text(), log)
        if (f"after step {newest}\n" if newest else "Starting a new run") not in log.read_text():
            raise SystemExit(f"It did not resume from step {newest}:\n{log.read_text()}")
        time.sleep(generator.uniform(0, 2))
        if kill % 2:
            _wait_for(lambda: bool(_drafts(run) - old_drafts), log)
        victims = generator.sample(processes, generator.choice([1, 2, RANKS, RANKS]))
        for process in victims:
            process.kill()
        _wait_for(lambda: not any(process.is_alive() for process in processes), log)
    finally:
        for process in processes:
            process.kill()
    is_torn = bool(_drafts(run) - old_drafts)
    print(
        f"kill {kill}: resumed after step {newest}, killed {len(victims)} rank(s){' in a save' * is_torn}", flush=True
    )
    return is_torn


def _start(scratch: Path, run: str, *more: str) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*RUN.split(), f"data.paths=[{scratch / 'text'}]", f"run.dir={scratch / run}", *more]
    context = multiprocessing.get_context("forkserver")
    processes: list[BaseProcess] = [
        context.Process(target=_rank, args=(rank, port, words, scratch / f"{run}-{rank}.log")) for rank in range(RANKS)
    ]
    for process in processes:
        process.start()
    return processes


def _rank(rank: int, port: int, words: list[str], log: Path) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(attnres(words))


def _newest_step(run: Path) -> int:
    return next((Manifest.read(path).progress.step for path in newest_first(run / "checkpoints")), 0)


def _drafts(run: Path) -> set[tuple[Path, int]]:
    """With their times, since a restart writes a torn checkpoint again under the same name."""
    try:
        return {(path, path.stat().st_ctime_ns) for path in (run / "checkpoints").glob("*.partial")}
    except FileNotFoundError:  # one became whole just now
        return set()


def _wait_for(condition: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"The job hangs:\n{log.read_text()}")
        time.sleep(0.005)


if __name__ == "__main__":
    sys.exit(main())
