"""What the logged figures cost a real run, as a share of its steps: `python -m benchmarks.dashboard_cost [KEY=VALUE]`.

A difference between two runs would drown in their noise, so a profile times the functions that measure and log.
"""

import cProfile
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from inspect import unwrap

import torch

import attnres_train
from attnres_train.training.callbacks.layers import LayerProbe
from attnres_train.training.callbacks.report import Report
from benchmarks.speed.cpu_throughput import SHAPE

KEYS = "optim=adamw train.steps=40 eval.every=0 diagnostics.every=0 wandb.mode=offline"
PARTS: dict[str, Callable[..., object]] = {
    "norms by layer": LayerProbe.around_update,
    "rows, with the losses by source": Report.after_step,
}


def main() -> None:
    torch.set_num_threads(1)  # as under torchrun
    with tempfile.TemporaryDirectory() as folder:
        prepare = ["prepare", f"{sysconfig.get_path('stdlib')}/*.py", "--out", f"{folder}/text"]
        subprocess.run([sys.executable, "-m", "attnres_train", *prepare], check=True, stdout=subprocess.DEVNULL)
        config = {"data": {"paths": [f"{folder}/text"]}, "run": {"dir": f"{folder}/run"}}
        with cProfile.Profile() as profile:
            outcome = attnres_train.train(config, *f"{SHAPE} {KEYS}".split(), *sys.argv[1:])

    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    shares = {name: seconds[unwrap(part).__code__] / outcome.metrics["seconds"] for name, part in PARTS.items()}
    print(*(f"{name}: {share:.2%}" for name, share in shares.items()), sep="\n")
    print(f"in all: {sum(shares.values()):.2%} of {outcome.metrics['seconds'] / outcome.step:.2f} s a step")


if __name__ == "__main__":
    main()
