"""Trains through the pipeline on two nodes, kills each in turn, and compares the result with an unbroken run.

The nodes are network namespaces, so this needs root and iproute2: python -m benchmarks.two_nodes
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from benchmarks.namespaces import ADDRESSES, LINK, Node, two_nodes

LAUNCHER = Path(__file__).parents[1] / "launch" / "torchrun.sh"
STEPS, SAVE_EVERY = 60, 5
OVERRIDES = (
    f"parallel.pp=2 parallel.vpp=2 train.steps={STEPS} checkpoint.every={SAVE_EVERY} model.layers=4 train.seq_len=32 "
    "train.global_batch=8 log.every=1 eval.every=0 run.device=cpu wandb.mode=disabled"
)
LIMIT_SECONDS = 600


def launch(node: Node, corpus: Path, run_dir: Path) -> subprocess.Popen[bytes]:
    settings = {
        "PYTHON": sys.executable,
        "NNODES": "2",
        "NPROC_PER_NODE": "1",
        "MASTER_ADDR": ADDRESSES[0],
        "NODE_ADDR": node.address,
        "GLOO_SOCKET_IFNAME": LINK,
        "OMP_NUM_THREADS": "1",
    }
    words = [str(LAUNCHER), *OVERRIDES.split(), f"data.paths=[{corpus}]", f"run.dir={run_dir}"]
    with Path(f"{run_dir}.{node.address}.log").open("a") as log:
        command = node.inside(words)
        return subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)


def checkpoints_in(run_dir: Path) -> list[Path]:
    return sorted(run_dir.glob("checkpoints/step_*[0-9]"))


def saved_step(run_dir: Path) -> int:
    return max((int(path.name.removeprefix("step_")) for path in checkpoints_in(run_dir)), default=0)


def train(nodes: list[Node], corpus: Path, run_dir: Path, kills: list[tuple[int, Node]]) -> object:
    """The last checkpoint's chunks. Each kill waits for a saved step, and a failed node is launched again."""
    launchers = {node: launch(node, corpus, run_dir) for node in nodes}
    started, relaunches_left = time.monotonic(), len(nodes) * len(kills)
    while any(launcher.poll() != 0 for launcher in launchers.values()):
        seconds, step = time.monotonic() - started, saved_step(run_dir)
        if seconds > LIMIT_SECONDS:
            sys.exit(f"No result after {LIMIT_SECONDS} s. The logs are in {run_dir.parent}.")
        if kills and kills[0][0] <= step < STEPS:
            (_, victim), *kills = kills
            victim.kill()
            print(f"{seconds:4.0f} s: killed {victim.address}, with step {step} saved", flush=True)
        for node, launcher in launchers.items():
            if code := launcher.poll():
                if not relaunches_left:
                    sys.exit(f"{node.address} exited with {code}. The logs are in {run_dir.parent}.")
                print(f"{seconds:4.0f} s: {node.address} exited with {code}, and is launched again", flush=True)
                launchers[node], relaunches_left = launch(node, corpus, run_dir), relaunches_left - 1
        time.sleep(0.1)
    if kills or saved_step(run_dir) != STEPS:
        sys.exit(f"The run ended at step {saved_step(run_dir)}, with {len(kills)} kill(s) to come.")
    print(f"{time.monotonic() - started:4.0f} s: the {run_dir.name} run has finished", flush=True)
    return json.loads((checkpoints_in(run_dir)[-1] / "manifest.json").read_bytes())["chunks"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = Path(tempfile.mkdtemp(prefix="two-nodes-"))
    corpus = folder / "text"
    subprocess.run([sys.executable, "-m", "attnres_train", "prepare", textwrap.__file__, "--out", corpus], check=True)
    with two_nodes() as nodes:
        unbroken = train(nodes, corpus, folder / "unbroken", kills=[])
        # The first node also hosts the meeting point, so its loss ends the other's torchrun too.
        broken = train(nodes, corpus, folder / "broken", kills=[(STEPS // 4, nodes[1]), (STEPS // 2, nodes[0])])
    rows = (folder / "broken" / "metrics.jsonl").read_text().splitlines()
    if [json.loads(row)["step"] for row in rows].count(1) != 1:
        sys.exit(f"The broken run began anew instead of resuming. The runs are in {folder}.")
    if broken != unbroken:
        sys.exit(f"The last checkpoints differ. The runs are in {folder}.")
    print(f"Every checksum of the last checkpoint equals the unbroken run's. The runs are in {folder}.")


if __name__ == "__main__":
    main()
