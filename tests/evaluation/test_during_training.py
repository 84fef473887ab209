"""Tasks of lm-evaluation-harness between two steps."""

import json
import os

import pytest

from harness_tasks import keep_to, write_task
from ranks import free_ports, outcome_of, run_ranks
from small import last_chunks, metrics_of

LAYOUT = "model.layers=2 parallel.pp=2 train.steps=3 diagnostics.every=0"


def in_turn(commands, folder, ports):
    """The harness takes seconds to import, so one job runs them all."""
    keep_to(folder)
    outcomes = []
    for words, port in zip(commands, ports, strict=True):
        os.environ["MASTER_PORT"] = str(port)
        outcomes.append(outcome_of(words))
    return outcomes


def test_scores_are_logged_and_kept_and_training_is_bit_equal(train, train_words, tmp_path):
    run = tmp_path / "run"
    tasks = [write_task(tmp_path, kind, kind) for kind in ("rolling", "written")]
    commands = [
        train_words(f"{LAYOUT} eval.tasks=[{tmp_path}/missing.yaml]", "refused"),
        train_words(f"{LAYOUT} eval.tasks=[{tasks[0]},{tasks[1]}] eval.tasks_every=2 log.every=0"),
        ["eval", run, "--tasks", tasks[0], "--json"],
    ]
    refused, trained, evaluated = run_ranks(2, in_turn, commands, tmp_path, free_ports(3))[0]
    assert refused.code == 2 and "missing.yaml" in refused.stderr and not (tmp_path / "refused/metrics.jsonl").exists()
    assert (trained.code, evaluated.code) == (0, 0), (trained, evaluated)
    train(2, LAYOUT, "without")
    assert last_chunks(run, 3) == last_chunks(tmp_path / "without", 3)

    logged = {row["step"]: row.get("eval/rolling/bits_per_byte") for row in metrics_of(run)}
    kept = [json.loads(line) for line in (run / "evals.jsonl").read_text().splitlines()]
    scores = [row["results"]["rolling"]["bits_per_byte,none"] for row in kept]
    assert [row["step"] for row in kept] == [2, 3, 3]
    assert logged == {1: None, 2: scores[0], 3: scores[1]}
    assert scores[0] != scores[1] == pytest.approx(scores[2], rel=1e-6)
    assert not (run / ".scoring").exists()
