"""Ways to use the `trained_run` fixture, for the tests of `generate` and `eval`."""

import contextlib
from dataclasses import replace

import torch

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.checkpoint.folder import load
from attnres_train.checkpoint.trained import Trained
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import Sequences
from ranks import outcome_of, run_ranks
from small import engine_for


def commands(*each):
    """Their outcomes, from one process."""
    return run_ranks(1, outcomes_of, each)[0]


def outcomes_of(each):
    return [outcome_of(words) for words in each]


@contextlib.contextmanager
def logits_of(run):
    """Inside a rank: a function from ids to their logits [S, V], by the trainer's own engine."""
    trained = Trained.at(str(run))
    with contextlib.redirect_stdout(None), engine_for(replace(trained.config, parallel=ParallelConfig())) as engine:
        load(trained.path, trained.manifest, engine.shards(with_copies=True), engine.groups.control)
        engine.runner.all_gather_params()
        stage, heads_input = engine.model.stage(0), []
        finish = stage.scheme.finish
        stage.scheme.finish = lambda state: heads_input.append(finish(state)) or heads_input[-1]

        @torch.no_grad()
        def logits(ids):
            tokens = torch.tensor([ids])
            stage(DepthState(), Microbatch.of(tokens, tokens, Sequences(1)), AuxOutputs())
            return heads_input.pop() @ stage.head.weight.T

        yield logits
