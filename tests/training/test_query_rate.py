"""The default rate of the depth queries, and the runs that keep another."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from attnres_train.config.compose import SHIPPED
from attnres_train.loading import load_config
from attnres_train.schema.history import checksum_of
from attnres_train.schema.recipe import Recipe
from ranks import run_command
from small import last_chunks, metrics_of

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"
ONE_LAYER = "model.layers=1 residual.block_size=1 optim.lr=0.008 train.steps=2 eval.every=0 diagnostics.every=0"


def test_each_stage_caps_the_rate_and_a_given_factor_is_obeyed():
    stage = "optim.lr=0.01 stages.late.first_step=5 stages.late.optim.lr=0.001"
    for given, factors in [("", [0.2, 1]), ("residual.query_lr_multiplier=3", [3, 3])]:
        recipe = Recipe(load_config(f"{stage} {given}".split()))
        assert [config.query_lr_multiplier for config in recipe.configs()] == pytest.approx(factors)
    assert load_config(["optim.lr=0"]).query_lr_multiplier == 1


def test_the_papers_experiments_keep_the_papers_rates():
    names = [path.stem for path in (SHIPPED / "experiment").glob("paper_*.yaml")]
    assert {load_config([f"experiment={name}"]).query_lr_multiplier for name in names} == {1}


def test_a_run_that_goes_on_keeps_its_factor_until_another_is_given(train, tmp_path):
    for name, factor in [("default", "null"), ("quarter", 0.25), ("whole", 1)]:
        train(1, f"{ONE_LAYER} residual.query_lr_multiplier={factor}", name)
    chunks = {name: last_chunks(tmp_path / name, 2) for name in ("default", "quarter", "whole")}
    assert chunks["default"] == chunks["quarter"] != chunks["whole"]

    train(1, f"{ONE_LAYER} residual.query_lr_multiplier=1 train.stop_at=1")
    assert "query_lr_multiplier changes" not in train(1, ONE_LAYER).stdout
    assert last_chunks(tmp_path / "run", 2) == chunks["whole"]
    assert "is finished" in train(1, f"{ONE_LAYER} --multirun").stdout
    assert "from 1.0 to 0.5" in train(1, f"{ONE_LAYER} train.steps=3 residual.query_lr_multiplier=0.5").stdout


def test_a_run_of_version_1_keeps_the_full_rate_under_a_file_that_never_named_it(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    saved = (folder / "run" / "config.yaml").read_text()
    (folder / "mine.yaml").write_text(saved.replace("  query_lr_multiplier: 1.0\n", ""))
    assert load_config(name=str(folder / "mine.yaml")).query_lr_multiplier < 1
    words = ["train", "-cn", "mine.yaml", "train.stop_at=null", "parallel.pp=1", "parallel.tp=1"]
    (outcome,) = run_command(1, *words, before=partial(os.chdir, folder))
    assert outcome.code == 0 and metrics_of(folder / "run")[-1]["step"] > 3, outcome
    resumed = load_config(name=str(folder / "run" / "config.yaml"))
    assert resumed.query_lr_multiplier == 1 and not resumed.history.earlier


def test_the_checksum_of_a_history_from_before_the_rule_still_holds():
    config = load_config(["optim.lr=0.01"])
    stored = replace(config, residual=replace(config.residual, query_lr_multiplier=1.0))
    assert checksum_of(stored) == "crc32:c0eae02c"  # as release 0.2 computes it
