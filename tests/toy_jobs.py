"""Jobs for the tests of the GPU queue. They import nothing slow, and only they move the queue's clock."""

import subprocess
import sys
import time
from pathlib import Path


def now(work):
    return sum(map(int, (work / "clock").read_text().split()))


def stall(context, seconds):
    with (context.text.parent / "clock").open("a") as clock:
        print(seconds, file=clock)
    time.sleep(60)


def give(context, name, value):
    return {name: value}


def crash(context):
    raise RuntimeError("the kernel is broken")


def hang(context, record):
    """Its child is in a session of its own, as torchrun's ranks are."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    Path(record).write_text(str(child.pid))
    yield "so far", 1
    stall(context, 150)


def end_at_the_second_start(context):
    marker = context.folder / "started"
    if not marker.exists():
        marker.touch()
        stall(context, 150)
    return {"starts": 2}


def run_out_of_memory_once(context):
    marker = context.folder / "started"
    if not marker.exists():
        marker.touch()
        raise RuntimeError("CUDA out of memory")
    return {}
