"""One small trained run for the tests of `generate` and `eval`."""

import contextlib
import io
from dataclasses import replace

import pytest
import torch

from attnres_parallel.layout import ParallelConfig
from attnres_parallel.pipeline.state import DepthState
from attnres_train.checkpoint.folder import load
from attnres_train.checkpoint.trained import Trained
from attnres_train.cli import main
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import Notes, Sequences
from ranks import Outcome, run_command, run_ranks
from small import HYBRID, SMALL, engine_for

_runs = []  # pytest makes a fixture anew for each module that imports it


@pytest.fixture(scope="session")
def trained_run(corpus, tmp_path_factory):
    """Saved by a pipeline, a layout that inference never has."""
    if not _runs:
        run = tmp_path_factory.mktemp("trained") / "run"
        keys = (
            f"{SMALL} {HYBRID} parallel.pp=2 train.steps=8 train.micro_batch=4 optim.warmup_steps=1 optim.lr=0.01 "
            f"eval.batches=2 diagnostics.every=0 data.val_fraction=0.02 data.paths=[{corpus}] run.dir={run}"
        )
        assert [outcome.code for outcome in run_command(2, "train", *keys.split())] == [0, 0]
        _runs.append(run)
    return _runs[0]


def commands(*each):
    """Their outcomes, from one process."""
    return run_ranks(1, outcomes_of, each)[0]


def outcomes_of(each):
    outcomes = []
    for words in each:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            code = main([str(word) for word in words])
        outcomes.append(Outcome(code, out.getvalue(), errors.getvalue()))
    return outcomes


@contextlib.contextmanager
def logits_of(run):
    """Inside a rank: a function from ids to their logits [S, V], by the trainer's own engine."""
    trained = Trained.at(str(run))
    with contextlib.redirect_stdout(None), engine_for(replace(trained.config, parallel=ParallelConfig())) as engine:
        load(trained.path, engine.shards(with_copies=True), lambda manifest: None, engine.groups.control)
        engine.optimizer.publish()
        stage, heads_input = engine.stage(0), []
        finish = stage.scheme.finish
        stage.scheme.finish = lambda state: heads_input.append(finish(state)) or heads_input[-1]

        @torch.no_grad()
        def logits(ids):
            tokens = torch.tensor([ids])
            stage(DepthState(), Microbatch(tokens, tokens, Sequences(1)), Notes())
            return heads_input.pop() @ stage.head.weight.T

        yield logits
