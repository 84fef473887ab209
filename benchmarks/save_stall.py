"""How long a save holds up training, in the background and blocking: `python -m benchmarks.save_stall [FOLDER]`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.saver import Saver
from attnres_train.checkpoint.storage import Manifest
from attnres_train.data.batch import Batch
from attnres_train.loading import load_config
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job

MODEL = "model.hidden=512 model.moe.experts=32 model.moe.expert_hidden=512 optim=adamw train.global_batch=2"
REPEATS, STEPS = 7, 4


def main() -> None:
    torch.set_num_threads(1)  # as under torchrun, which leaves the saving thread a core
    config = load_config(MODEL.split())
    with join_job([config]) as job, tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as folder:
        engine = Engine(config, *job.begin(config))
        engine.initialise()
        shards = engine.shards(with_copies=False)
        saver = Saver(Checkpoints(Path(folder), job.background_control), shards, job.control)
        tokens = torch.randint(256, (2, 2, config.train.seq_len))
        batch = Batch(tokens[0], tokens[1], tokens[0] < 0)

        waits: dict[str, list[float]] = {"none": [], "background": [], "blocking": []}
        steps: dict[str, list[float]] = {mode: [] for mode in waits}
        for number, mode in enumerate([*waits] * REPEATS):
            started = time.perf_counter()
            if mode != "none":
                saver.start(Manifest(Progress(number), {}, [], []), keep=1)
            if mode == "blocking":
                saver.wait()
            waits[mode].append((resumed := time.perf_counter()) - started)
            for _ in range(STEPS):
                engine.update(1e-4, engine.compute_gradients(batch).grad_norm, number)
            steps[mode].append(time.perf_counter() - resumed)
            saver.wait()

    wait, step = ({mode: statistics.median(times) for mode, times in each.items()} for each in (waits, steps))
    print(f"{sum(shard.values.nbytes for shard in shards) / 2**20:.0f} MiB a checkpoint; medians of {REPEATS}")
    print(f"blocking: {wait['blocking']:.3f} s")
    print(f"background: {wait['background']:.3f} s, {wait['background'] / wait['blocking']:.1%} of that")
    print(f"the longest in the background: {max(waits['background']):.3f} s")
    print(f"the next {STEPS} steps: {step['background']:.3f} s, against {step['none']:.3f} s without a save")


if __name__ == "__main__":
    main()
