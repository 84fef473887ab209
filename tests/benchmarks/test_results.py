"""The manual's figures against the runs that it reports."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = (ROOT / "docs" / "results.md").read_text()


def test_the_default_query_rates_differences_are_those_of_the_record():
    results = json.loads((RESULTS / "query_rate.json").read_text())["results"]
    assert len(results) == 4
    for size, found in results.items():
        cells = ["{difference:+.3f} ± {standard_error:.3f}".format(**found[rate]) for rate in list(found)[1:]]
        assert f"| {size} | {found['best']['lr']} | {' | '.join(cells)} |" in PAGE


def figure(value, interval, digits):
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(value, *interval, n=digits)


def test_the_studys_verdicts_and_multiplier_are_those_of_its_report():
    readme = (ROOT / "README.md").read_text()
    study = json.loads((RESULTS / "study.json").read_text())
    assert len(study["verdicts"]) == len(study["multipliers"]) == 3
    for verdict in study["verdicts"]:
        baseline = study["experiments"][verdict["baseline_experiment"] - 1]
        tokens, rate = baseline["tokens"]["mean"], baseline["settings"]["optim.lr"]
        cells = f"{tokens / 1e6:.1f}M | {rate} | {baseline['val_loss']['mean']:.3f}"
        difference = figure(verdict["difference"], verdict["interval"], 3)
        assert f"| {cells} | {difference} | {verdict['time_ratio']:.2f} |" in PAGE
    gains = [-verdict["difference"] for verdict in study["verdicts"]]
    low, high = study["verdicts"][-1]["interval"]
    assert "gained {:.3f} and {:.3f} nats".format(*gains[:2]) in readme
    assert f"gained {gains[-1]:.3f} (95% interval {-high:.3f} to {-low:.3f})" in readme
    ratios = [verdict["time_ratio"] for verdict in study["verdicts"]]
    assert f"{min(ratios):.2f} to {max(ratios):.2f} times as long" in readme
    multipliers = [figure(found["multiplier"], found["interval"], 2) for found in study["multipliers"]]
    assert all(text in PAGE for text in multipliers) and all(text in readme for text in multipliers[::2])


def test_the_losses_at_the_rules_rate_and_the_tuned_one_are_those_of_their_report():
    experiments = json.loads((RESULTS / "study-held-rate.json").read_text())["experiments"]
    blocks = [experiment for experiment in experiments if experiment["scheme"] == "block"]
    assert len(blocks) == 2
    for block in blocks:
        paired = block["against_prenorm"]
        losses = [f"{found['val_loss']['mean']:.3f}" for found in (experiments[paired["baseline"] - 1], block)]
        cells = [block["settings"]["optim.lr"], *losses, figure(paired["difference"], paired["interval"], 3)]
        assert f"| {' | '.join(cells)} |" in PAGE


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
