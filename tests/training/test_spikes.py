"""A step's loss is judged against what its own sources usually give."""

import random

import pytest

from attnres_train.checkpoint.progress import Progress
from attnres_train.data.position import DataPosition
from attnres_train.schema.sections import TrainConfig
from attnres_train.training.bad_steps import accept_step

LOSSES = {"web": 2.0, "rare": 7.0}


def skipped_steps(batch, every, usual=0, spikes=()):
    """The harder source has `usual` rows in each step, and one more in every so many. A spike doubles the loss."""
    draw, skipped = random.Random(0), []
    progress = Progress(data=DataPosition(shares={"web": 0.9, "rare": 0.1}))
    for step in range(1, 400):
        rows = ["rare"] * (usual + (step % every == 0))
        rows += ["web"] * (batch - len(rows))
        loss = sum(draw.gauss(LOSSES[name], LOSSES[name] / 20) for name in rows) / batch * (1 + (step in spikes))
        if not accept_step(loss, 1, progress, TrainConfig(), {name: rows.count(name) / batch for name in rows}):
            skipped.append(step)
        progress.step = step
    return skipped


@pytest.mark.parametrize(("batch", "every", "usual"), [(1, 45, 0), (4, 45, 0), (4, 150, 0), (8, 70, 1)])
def test_a_rare_harder_source_is_no_spike(batch, every, usual):
    assert skipped_steps(batch, every, usual) == []


@pytest.mark.parametrize(("batch", "every", "spikes"), [(8, 45, [100, 225]), (256, 150, [100, 150])])
def test_a_real_spike_is_skipped_with_or_without_that_source(batch, every, spikes):
    assert skipped_steps(batch, every, spikes=spikes) == spikes
