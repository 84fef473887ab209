"""The jobs that train or time something. The arguments are DEVICE TEXT FOLDER METHOD, and then that method's."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from attnres_train.loading import load_config
from benchmarks.speed import rows
from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.residual_path import time_path
from benchmarks.speed.whole_step import MODELS, REHEARSAL, config_for, most_experts_that_fit, time_step

LOSS_TO_REACH = 4.0  # nats a byte. A model that knew only that the text is bytes would have 5.5
# A kernel is compiled for a layer's sizes, so a model with few layers and words needs nearly the same ones.
_WARM_UP = "model.layers=2 model.vocab_size=1024 train.global_batch=4"


@dataclass(frozen=True)
class Measures:
    """Each method returns a job's figures. One with an `error` has failed."""

    device: torch.device  # the CPU in a rehearsal
    text: Path  # holds the token files `train` and `validation`
    folder: Path
    is_warm_up: bool

    def train(self, *overrides: str) -> Result:
        """`throughput`'s shape, with few experts and a vocabulary of bytes, so that it starts and saves in seconds."""
        keys = "model.moe.experts=16 model.vocab_size=264 train.steps=40 optim.warmup_steps=10 train.spike_sigmas=null"
        with tempfile.TemporaryDirectory() as run:
            self._attnres("train", f"{keys} log.every=1 eval.batches=1 {' '.join(overrides)}", f"run.dir={run}")
            steps = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        figures = {"val_loss": steps[-1]["val_loss"], "losses": [step["loss"] for step in steps]}
        if overrides:  # without them it runs beside the warm-ups
            figures["tokens_per_second"] = round(statistics.median(step["tokens_per_second"] for step in steps))
        return figures if figures["val_loss"] < LOSS_TO_REACH else figures | {"error": "it did not learn"}

    def tune(self) -> Result:
        minutes = "6" if self.device.type == "cuda" else "0.5"
        self._attnres("tune", "optim=adamw", "--out", str(self.folder), "--minutes", minutes)
        config = load_config(name=str(self.folder / "config.yaml"))
        paths = f"train.fast_paths=[{','.join(sorted(config.fast_paths_on(self.device.type)))}]"
        passes = f"train.micro_batch={config.train.micro_batch} train.recompute={config.train.recompute}"
        kernels = f"train.compile={config.train.compiles_on(self.device.type)} model.backend={config.model.backend}"
        return {"fast_paths": paths, "tuned": f"{paths} {passes} {kernels}"}

    def step(self, model: str, *overrides: str) -> Result:
        keys = " ".join([*overrides, _WARM_UP if self.is_warm_up else ""])
        if model == "48b":  # as many as fit under Block AttnRes, for its twin too
            keys += f" model.moe.experts={most_experts_that_fit(model, self.device, f'{keys} residual=block')}"
        return {"overrides": keys} | time_step(self.device, config_for(model, keys, self.device))

    def peer(self, name: str) -> Result:
        config = config_for("436m-gqa", f"optim=adamw {_WARM_UP if self.is_warm_up else ''}", self.device)
        return rows.peer_that_fits(Arms(self.device, seconds=3600), name, config, share=1)  # the queue has the limit

    def residual(self, arm: str) -> Result:
        case = rows.MAIN_CASE._replace(tokens=256) if self.is_warm_up else rows.MAIN_CASE
        return time_path(self.device, arm, rows.sized(case, self.device))

    def _attnres(self, command: str, keys: str, *words: str) -> None:
        tiny = f"{REHEARSAL} model.vocab_size=264 optim.lr=0.03" if self.device.type == "cpu" else ""
        settings = f"{MODELS['436m-gqa']} {keys} {tiny} run.device={self.device.type} wandb.mode=disabled".split()
        data = [f"data.paths=[{self.text / 'train'}]", f"data.val_paths=[{self.text / 'validation'}]"]
        subprocess.run([sys.executable, "-m", "attnres_train", command, *settings, *data, *words], check=True)


def main(device: str, text: str, folder: str, name: str, *arguments: str) -> int:
    measures = Measures(torch.device(device), Path(text), Path(folder), "--warm-up" in arguments)
    figures = getattr(measures, name)(*" ".join(arguments).replace("--warm-up", "").split())
    Path(folder, "figures.json").write_text(json.dumps(figures))
    return int("error" in figures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
