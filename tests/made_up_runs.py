"""Synthetic run folders whose answers are known."""

import json
from functools import reduce

import pytest
import yaml

from attnres_train.report.comparison import as_json, compare
from attnres_train.report.runs import load_runs

PFLOPS_DAY = 8.64e19


def row(step, loss, **others):
    return {"step": step, "tokens": 100 * step, "flops": 1e9 * step, "seconds": step / 2, "loss": loss} | others


def lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows)


@pytest.fixture
def make_run(tmp_path):
    """Writes a finished run of 100 steps under `tmp_path / "runs"`."""

    def make(name, settings="", loss=2.0, compute=1.0, rows=None, status=("finished", 100)):
        config = {}
        common = "model.layers=2 residual.name=block residual.block_size=2 optim.lr=0.1 train.steps=100 run.seed=0"
        for word in f"{common} {settings}".split():
            key, _, value = word.partition("=")
            *sections, last = key.split(".")
            reduce(lambda within, section: within.setdefault(section, {}), sections, config)[last] = yaml.safe_load(
                value
            )
        last = row(100, loss + 0.5, val_loss=loss, flops=compute * PFLOPS_DAY, tokens=100 * config["train"]["steps"])
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / "metrics.jsonl").write_text(
            lines([row(1, 9), row(50, 5, val_loss=4), last] if rows is None else rows)
        )
        if status:
            (folder / "status.json").write_text(json.dumps({"state": status[0], "step": status[1]}))
        return folder

    return make


@pytest.fixture
def summary(tmp_path):
    return lambda: as_json(compare(load_runs([tmp_path / "runs"])))
