"""Shows what carries over from a narrow model to a wide one, with muP and without: python -m benchmarks.transfer

`coordinates` gives how far a few steps move each kind of activation. `rates` gives the best learning rate on real text.
"""

import argparse
import json
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attnres_train
from attnres_train.commands.main import main as attnres
from attnres_train.loading import load_config
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job, join_job
from benchmarks.record import write_record
from benchmarks.speed.whole_step import random_batch

BASE_WIDTH, BASE_LAYERS = 32, 2
PARAMETRISATIONS = {"mup": f"optim.mup_width={BASE_WIDTH} optim.mup_layers={BASE_LAYERS}", "standard": ""}
_RUN = (
    "train.seq_len=64 train.global_batch=8 train.micro_batch=8 train.steps=200 eval.batches=16 train.spike_sigmas=null"
)
_QUIET = "run.device=cpu wandb.mode=disabled log.every=0 diagnostics.every=0 eval.every=1000"


def shape(width: int, layers: int = BASE_LAYERS) -> str:
    return (
        f"model.layers={layers} model.hidden={width} model.head_dim=16 model.heads={width // 16} model.kv_heads=null "
        f"model.mlp_hidden={2 * width} model.moe.experts=0 model.norm_eps=1e-8 residual.block_size={layers // 2}"
    )


def coordinate_changes(job: Job, config: Config, steps: int = 3, lr: float = 1e-3) -> dict[str, float]:
    """Returns the RMS of the change that a few steps make to the logits, the depth logits and the summed outputs."""
    engine = Engine(config, *job.begin(config))
    engine.initialise()
    stage, batch = engine.model.stage(0), random_batch(config)
    head = stage.head
    assert head
    seen: dict[str, list[Tensor]] = defaultdict(list)
    for sublayer in stage.sublayers.values():
        sublayer.register_forward_hook(lambda _, __, output: seen["outputs"].append(output.detach()))
    head.register_forward_pre_hook(lambda _, inputs: seen["logits"].append(inputs[0].detach() @ head.weight.detach().T))

    def measure() -> dict[str, Tensor]:
        seen.clear()
        engine.evaluate(batch)
        outputs = torch.stack(seen["outputs"]).sum(0)
        keys = torch.nn.functional.rms_norm(outputs, outputs.shape[1:])
        query = stage.scheme.weight(config.model.sublayers, "depth_query").detach()
        return {"logits": seen["logits"][0], "outputs": outputs, "depth logits": keys @ query}

    before = measure()
    for step in range(steps):
        engine.update(lr, engine.compute_gradients(batch).grad_norm, step)
    return {name: (after - before[name]).square().mean().sqrt().item() for name, after in measure().items()}


def coordinates(optimizers: Sequence[str]) -> dict[str, Any]:
    sizes = [(32, 2), (128, 2), (512, 2), (32, 8), (32, 32)]
    results: dict[str, Any] = defaultdict(dict)
    with join_job([load_config(_QUIET.split())]) as job:
        for optimizer, (name, keys), (width, layers) in product(optimizers, PARAMETRISATIONS.items(), sizes):
            config = load_config(f"optim={optimizer} {shape(width, layers)} {_RUN} {_QUIET} {keys}".split())
            results[f"{optimizer}, {name}"][f"{width} x {layers}"] = coordinate_changes(job, config)
    return results


def rates(optimizers: Sequence[str]) -> dict[str, Any]:
    """Each grid doubles or halves the rate until its best value has a worse one on both sides."""
    results: dict[str, Any] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        attnres(["prepare", f"{sysconfig.get_path('stdlib')}/*.py", "--out", f"{folder}/text"])
        for optimizer, (name, keys), width in product(optimizers, PARAMETRISATIONS.items(), (32, 128)):
            losses: dict[float, float] = {}
            best = 2**-6
            while lacking := [rate for rate in (best, best / 2, best * 2) if rate not in losses]:
                words = f"optim={optimizer} {shape(width)} {_RUN} {_QUIET} {keys} optim.lr={lacking[0]}".split()
                places = {"data": {"paths": [f"{folder}/text"]}, "run": {"dir": tempfile.mkdtemp(dir=folder)}}
                losses[lacking[0]] = attnres_train.train(places, *words).metrics["val_loss"]
                best = min(losses, key=losses.__getitem__)
            results[f"{optimizer}, {name}"][width] = {"best": best, "losses": dict(sorted(losses.items()))}
    return results


def main() -> None:
    rows = {"coordinates": coordinates, "rates": rates}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--optimizers", nargs="+", choices=("muon", "adamw"), default=("muon", "adamw"))
    parser.add_argument("--out", type=Path, help="the JSON file (runs/benchmarks/transfer.json)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = {row: rows[row](args.optimizers) for row in args.rows}
    print(json.dumps(results, indent=1))
    print(f"Wrote {write_record('transfer', results, torch.device('cpu'), args.out)}")


if __name__ == "__main__":
    main()
