"""The manual's figures against the runs that it reports."""

import json
from pathlib import Path

from attnres_train.report.comparison import compare
from attnres_train.report.runs import load_runs

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = (ROOT / "docs" / "results.md").read_text()


def test_the_table_has_each_arms_mean_spread_and_gap():
    comparison = compare(load_runs([RESULTS / "residuals"]))
    assert len(comparison.experiments) == 5
    for experiment in comparison.experiments:
        loss, gap = experiment.final("val_loss"), comparison.gaps.get(experiment)
        seeds = ", ".join(f"{run.final('val_loss'):.3f}" for run in experiment.runs)
        (row,) = (line for line in PAGE.splitlines() if seeds in line)
        assert loss.count == 3 and f"{loss.mean:.3f} ± {loss.std:.3f}" in row
        assert not gap or f"{gap.difference:+.3f} ± {gap.standard_error:.3f}" in row


def test_every_tuning_run_is_reported():
    runs = load_runs([RESULTS / "residuals-tuning"])
    assert runs and all(f"{run.final('val_loss'):.3f}" in PAGE for run in runs)


def test_the_speeds_on_a_cpu_are_those_of_the_record():
    page = (ROOT / "docs" / "performance.md").read_text()
    results = json.loads((RESULTS / "throughput-cpu.json").read_text())["results"]
    for peer in ("transformers", "megatron-core", "torchtitan"):
        (row,) = (line.replace("*", "") for line in page.splitlines() if line.startswith(f"| {peer} "))
        ratio = "{median:.2f} ({q1:.2f} to {q3:.2f})".format(**results[f"block / {peer}, speed"])
        assert row.endswith(f"| {results[peer]['tokens_per_second']} | {ratio} |")


def test_the_exposed_shares_are_those_of_the_record():
    page = (ROOT / "docs" / "performance.md").read_text()
    results = json.loads((RESULTS / "slow_link.json").read_text())["results"]
    for arms in (results[dimension] for dimension in ("dp", "ep", "tp", "cp", "pp")):
        shares = [
            "{exposed_by_time:.2f}, {exposed_by_sleep:.2f}".format(**arms[arm]) for arm in ("overlap", "blocking")
        ]
        assert any(f"**{shares[0]}**" in line and f"| {shares[1]} |" in line for line in page.splitlines())


def test_the_manual_has_the_steps_that_each_rule_took_to_balance():
    rules = json.loads((RESULTS / "balancing.json").read_text())["results"]["rules"]
    page = (ROOT / "docs" / "model.md").read_text()
    assert len(rules) == 3 and all(f"| {rule['updates']} |" in page for rule in rules.values())
