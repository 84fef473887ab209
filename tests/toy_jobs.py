"""Jobs for the tests of the GPU queue. They import nothing slow."""

import subprocess
import sys
import time
from pathlib import Path


def give(context, name, value):
    return {name: value}


def crash(context):
    raise RuntimeError("the kernel is broken")


def hang(context, record):
    """Its child is in a session of its own, as torchrun's ranks are."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    Path(record).write_text(str(child.pid))
    yield "so far", 1
    time.sleep(60)


def end_at_the_second_start(context):
    marker = context.folder / "started"
    if not marker.exists():
        marker.touch()
        time.sleep(60)
    return {"starts": 2}


def run_out_of_memory_once(context):
    marker = context.folder / "started"
    if not marker.exists():
        marker.touch()
        raise RuntimeError("CUDA out of memory")
    return {}
