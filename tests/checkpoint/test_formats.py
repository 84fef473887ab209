"""Data and a run folder of format version 1, which every release must open. Never regenerate them."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from attnres_train.commands.main import main
from ranks import run_command
from small import metrics_of

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"


@pytest.mark.parametrize(("world", "layout"), [(1, "parallel.pp=1"), (2, "parallel.pp=2"), (2, "parallel.pp=1")])
def test_a_run_of_version_1_goes_on_as_it_did(tmp_path, world, layout):
    """The expected rows are the same run's, unbroken. They depend on weights, moments, bias and the order of data."""
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    words = ["train", "-cn", "run/config.yaml", "train.stop_at=null", layout, "parallel.tp=1"]
    outcome = run_command(world, *words, before=partial(os.chdir, folder))[0]
    assert outcome.code == 0, outcome.stderr
    assert "after step 3" in outcome.stdout
    for row, expected in zip(
        metrics_of(folder / "run"), json.loads((folder / "unbroken.json").read_text()), strict=True
    ):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_run_folder_of_version_1_can_be_reported(tmp_path):
    assert main(["report", str(VERSION_1 / "run"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "index.html").exists()
