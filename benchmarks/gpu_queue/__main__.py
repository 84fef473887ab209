"""Runs whatever has no result on a GPU for today's source, in pieces of 9 minutes. CONTRIBUTING.md explains it."""

import argparse
import hashlib
import math
import os
import shutil
import signal
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from benchmarks.gpu_queue import kit
from benchmarks.gpu_queue.jobs import JOBS, Job
from benchmarks.gpu_queue.results import COMMITTED, ROOT, Results, headline

MINUTES = 9


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_queue", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add = {}
    for command in (prepare, run, merge, status):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        add[command] = own.add_argument
    for command in (prepare, run):
        add[command]("--kit", type=Path, default=ROOT / "gpu-kit", help="the kit's folder (gpu-kit)")
    add[prepare]("--python", default="3.12", metavar="VERSION", help="of the GPU machine (3.12)")
    add[merge]("folder", type=Path, help="what `run --out` wrote")
    add[run]("jobs", nargs="*", metavar="JOB", help="only these; a name, or a pattern such as 'check/*'")
    add[run]("--out", type=Path, help="write the results and the log here, and leave the committed ones alone")
    add[run]("--minutes", type=float, help=f"the length of this piece ({MINUTES}; a rehearsal goes on to the end)")
    add[run]("--again", action="store_true", help="also run jobs that have a result")
    add[run]("--rehearse", action="store_true", help="run tiny versions on the CPU, to test the queue")
    add[run]("--work", type=Path, default=ROOT / "runs" / "gpu-queue", help="kept between pieces (runs/gpu-queue)")
    args = parser.parse_args(argv)
    try:
        return int(args.command(args) or 0)
    except InputError as error:
        print(f"gpu_queue: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gpu_queue: interrupted. The same command again goes on.", file=sys.stderr)
        return 1


def prepare(args: argparse.Namespace) -> None:
    """Fetch what a machine without a network needs."""
    kit.prepare(args.kit, args.python)
    print(f"{args.kit} holds {kit.size_of(args.kit) / 2**20:.0f} MiB. Copy it to the GPU machine with the checkout.")


def run(args: argparse.Namespace) -> int:
    """Run the next piece."""
    minutes = args.minutes if args.minutes is not None else math.inf if args.rehearse else MINUTES
    require(minutes > 0, f"--minutes={minutes} must be above 0.")
    deadline = time.monotonic() + 60 * minutes
    for pattern in args.jobs:
        is_known = any(fnmatchcase(job.name, pattern) for job in JOBS)
        require(is_known, f"No job matches {pattern!r}. `python -m benchmarks.gpu_queue status` lists them.")
    jobs = [job for job in JOBS if any(fnmatchcase(job.name, pattern) for pattern in args.jobs or ["*"])]
    name = "rehearsal" if args.rehearse else "gpu"
    work = args.work.resolve() / name
    kit.provide_packages(args.kit, work / f"python{sys.version_info.minor}")
    from benchmarks.gpu_queue.piece import Piece  # it may need the kit's packages

    machine = _describe_machine(args.rehearse)
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):  # or they would go with a job's temporary files
        os.environ.setdefault(cache, str(work / cache.lower()))
    committed = [] if args.rehearse else [COMMITTED]
    # The copy in `work` outlasts a checkout that is copied over this one.
    copies = [work / f"{name}.json", *([args.out / f"{name}.json"] if args.out else committed)]
    results = Results(args.rehearse)
    for path in filter(Path.exists, [*committed, *copies]):
        results.read(path)
    for path in copies:
        results.write(path)
    kit.provide_text(args.kit, work / "text")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = (args.out or work) / f"{name}.log"
    passed = Piece(results, machine, work, copies, log, deadline).run(jobs if args.again else pending(jobs, results))
    print(*results.ratios(), f"{len(pending(jobs, results))} job(s) have no result yet.", sep="\n")
    print(f"The results are in {copies[-1]}, and all output is in {log}")
    return int(not passed)


def pending(jobs: list[Job], results: Results) -> list[Job]:
    """In their order. One that the end of a piece has cut off goes behind the rest, since it may never end."""
    untried = [job for job in jobs if not results.of(job.name)]
    return untried + [job for job in jobs if results.of(job.name).get("status") == "cut off"]


def merge(args: argparse.Namespace) -> None:
    """Add a folder of results to the committed ones."""
    results = Results(is_rehearsal=False)
    for path in (COMMITTED, args.folder / COMMITTED.name):
        results.read(path)
    results.write(COMMITTED)
    for job in JOBS:
        if job.keeps and (args.folder / job.name).exists():
            shutil.copytree(
                args.folder / job.name, COMMITTED.parent / job.name, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
    print(f"Merged into {COMMITTED}")


def status(_: argparse.Namespace) -> None:
    """List the jobs, with their committed results for today's source."""
    results = Results(is_rehearsal=False)
    results.read(COMMITTED)
    for job in JOBS:
        print(f"{job.name:32} {headline(result) if (result := results.of(job.name)) else 'to run'}")
    print(*results.ratios(), sep="\n")


def _describe_machine(is_rehearsal: bool) -> dict[str, Any]:
    import torch

    from benchmarks.record import versions

    if is_rehearsal:
        return {"card": None, "versions": versions()}
    way_out = "Choose another Python with PYTHON=, or pass --rehearse."
    require(torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU. {way_out}")
    card = torch.cuda.get_device_properties(0)
    card_id = hashlib.sha256(str(card.uuid).encode()).hexdigest()[:8]  # two cards of one kind differ by a few percent
    return {"card": card.name, "card_id": card_id, "versions": versions()}


if __name__ == "__main__":
    sys.exit(main())
