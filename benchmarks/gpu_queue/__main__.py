"""Runs whatever has no result on a GPU for today's source, in pieces of under 9 minutes.

In the manual: docs/hardware.md
"""

import argparse
import math
import shutil
import sys
import time
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, RunError, require
from benchmarks.gpu_queue import kit, machine, tables
from benchmarks.gpu_queue.findings import findings
from benchmarks.gpu_queue.job import Job
from benchmarks.gpu_queue.jobs import JOBS
from benchmarks.gpu_queue.results import Results
from benchmarks.gpu_queue.schedule import matches
from benchmarks.gpu_queue.source import RESULTS, ROOT, source_hash

COMMITTED = ROOT / RESULTS / "gpu.json"
_MINUTES = 8.5  # which leaves time to pack the kernels


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.command(args) or 0)
    except (InputError, RunError) as error:
        print(f"gpu_queue: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("gpu_queue: interrupted. The same command again goes on.", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_queue", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    own = {}
    for command in (prepare, run, merge, status, docs):
        own[command.__name__] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own[command.__name__].set_defaults(command=command)
    for name in ("prepare", "run", "merge"):
        own[name].add_argument("--kit", type=Path, default=kit.KIT, help="the kit's folder (gpu-kit)")
    own["prepare"].add_argument("--python", default="3.12", metavar="VERSION", help="of the GPU machine (3.12)")
    own["merge"].add_argument("folder", type=Path, help="what `run --out` wrote")
    add = own["run"].add_argument
    add("jobs", nargs="*", metavar="JOB", help="only these; a name, or a pattern such as 'check/*'")
    add("--out", type=Path, help="write the results, the log and the kernels here, and leave the committed file alone")
    add("--minutes", type=float, help=f"the length of this piece ({_MINUTES}; a rehearsal goes on to the end)")
    add("--again", action="store_true", help="also run jobs that have a result")
    add("--rehearse", action="store_true", help="run tiny versions on the CPU, to test the queue")
    add("--work", type=Path, default=ROOT / "runs" / "gpu-queue", help="what is kept between pieces (runs/gpu-queue)")
    return parser


def prepare(args: argparse.Namespace) -> None:
    """Fetch what a machine without a network needs."""
    kit.prepare(args.kit, args.python)
    size = kit.size_of(args.kit) / 2**20
    print(f"{args.kit} holds {size:.0f} MiB. Copy it to the GPU machine with the checkout, and run: make gpu-queue")


def run(args: argparse.Namespace) -> int:
    """Run the next piece."""
    minutes = args.minutes if args.minutes is not None else math.inf if args.rehearse else _MINUTES
    require(minutes > 0, f"--minutes={minutes} must be above 0.")
    deadline = time.monotonic() + 60 * minutes
    jobs = _chosen(args.jobs)
    name = "rehearsal" if args.rehearse else "gpu"
    work = args.work.resolve() / name
    machine.provide_packages(args.kit, work / f"python{sys.version_info.minor}")
    # These need the kit's packages.
    from benchmarks.gpu_queue.kernel_cache import KernelCache
    from benchmarks.gpu_queue.run import Run

    description = machine.describe(args.rehearse)
    if args.rehearse:
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    # The copy in `work` outlasts a checkout that is copied over this one.
    copies = [work / f"{name}.json"]
    if args.out or not args.rehearse:
        copies.append(args.out / f"{name}.json" if args.out else COMMITTED)
    results = Results(args.rehearse)
    for path in {*copies, *([] if args.rehearse else [COMMITTED])}:
        if path.exists():
            results.read(path)
    source = source_hash()
    kernels = KernelCache(work / "kernels", source)
    if not args.rehearse:
        kernels.unpack(args.kit)
    kernels.use()
    machine.provide_text(args.kit, work / "text")

    log = (args.out or work) / f"{name}.log"
    passed = Run(results, source, description, work, kernels, copies, log).piece(jobs, deadline, args.again)
    if args.out and not kernels.pack(args.out):
        print("The compiled kernels are too large to travel, and stay on this machine.")
    print(f"The results are in {copies[-1]}, and all output is in {log}")
    return int(not passed)


def merge(args: argparse.Namespace) -> None:
    """Add a folder of results to the committed ones, put its kernels into the kit, and rewrite the tables."""
    from benchmarks.gpu_queue.kernel_cache import PARTS

    results = _committed()
    results.read(args.folder / COMMITTED.name)
    results.write(COMMITTED)
    docs(args)
    if parts := list(args.folder.glob(PARTS)):
        args.kit.mkdir(parents=True, exist_ok=True)
        for old in args.kit.glob(PARTS):
            old.unlink()
        if kit.size_of(args.kit) + sum(part.stat().st_size for part in parts) > kit.MOST_BYTES:
            print("The compiled kernels do not fit into the kit, so a new machine compiles them again.")
        else:
            for part in parts:
                shutil.copyfile(part, args.kit / part.name)
    print(f"Merged into {COMMITTED}")


def status(_: argparse.Namespace) -> None:
    """List the jobs, with their committed results for today's source."""
    results = _committed()
    source = source_hash()
    print(f"Source {source}")
    for job in (job for job in JOBS if not job.warms):
        result = results.of(job.name, source)
        print(f"{job.name:40} {f'{result.status}. {tables.headline(result)}' if result else f'to run: {job.about}'}")
    for compared, finding in findings(lambda job: results.of(job, source)):
        print(f"{compared}: {finding}".replace("`", ""))


def docs(_: argparse.Namespace) -> None:
    """Rewrite the manual's tables of what ran where."""
    for path, text in tables.pages(ROOT, _committed()).items():
        path.write_text(text)


def _committed() -> Results:
    results = Results(is_rehearsal=False)
    results.read(COMMITTED)
    return results


def _chosen(patterns: list[str]) -> list[Job]:
    for pattern in patterns:
        is_known = any(matches(job.name, [pattern]) for job in JOBS if not job.warms)
        require(is_known, f"No job matches {pattern!r}. `python -m benchmarks.gpu_queue status` lists them.")
    return [job for job in JOBS if job.warms or not patterns or matches(job.name, patterns)]


if __name__ == "__main__":
    sys.exit(main())
