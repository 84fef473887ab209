"""Tasks of lm-evaluation-harness between two steps."""

import os
import re

import pytest
import torch

from attnres_train.evaluation.during_training import TaskScorer
from harness_tasks import keep_to, write_task
from ranks import exit_codes, outcome_of, reserved_ports, run_command, run_ranks, started_command
from small import last_chunks, rows_in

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
    with reserved_ports(3) as ports:
        refused, trained, evaluated = run_ranks(2, in_turn, commands, tmp_path, ports)[0]
    assert refused.code == 2 and "missing.yaml" in refused.stderr and not (tmp_path / "refused/metrics.jsonl").exists()
    assert (trained.code, evaluated.code) == (0, 0), (trained, evaluated)
    train(2, LAYOUT, "without")
    assert last_chunks(run, 3) == last_chunks(tmp_path / "without", 3)

    kept = rows_in(run / "evals.jsonl")
    scores = [row["results"]["rolling"]["bits_per_byte,none"] for row in kept]
    assert [row["step"] for row in kept] == [2, 3, 3]
    assert re.search(f"Tasks at step 2: .*rolling/bits_per_byte {scores[0]:.4f}", trained.stdout)
    assert scores[0] != scores[1] == pytest.approx(scores[2], rel=1e-6)


def run_out_of_memory_when_scoring():
    def fail(*_):
        raise torch.OutOfMemoryError("no room for a second model")

    TaskScorer.check = lambda *_: None
    TaskScorer.score = fail


def score_by_the_step():
    TaskScorer.check = lambda *_: None
    TaskScorer.score = lambda _, period, progress: {"step": progress.step, "results": {}}


def test_a_crash_while_scoring_loses_neither_steps_nor_scores(train_words, tmp_path):
    words = train_words("model.layers=1 eval.tasks=[any] eval.tasks_every=2")
    with started_command(1, words, tmp_path, run_out_of_memory_when_scoring) as job:
        assert exit_codes(job) == [1]
    assert (tmp_path / "run" / "last_checkpoint").read_text() == "step_00000002\n"
    for _ in range(2):
        assert run_command(1, *words, before=score_by_the_step)[0].code == 0
    rows = rows_in(tmp_path / "run" / "evals.jsonl")
    assert [row["step"] for row in rows] == [2, 4, 6]
