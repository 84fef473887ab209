"""What each step of a run has, as it follows from the configuration."""

import math

import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.loading import load_config
from attnres_train.schema.recipe import Recipe
from small import small_config

FULL_STEP = 4 * 16  # tokens


def by_step(overrides, figure):
    recipe = Recipe(small_config(overrides))
    return [figure(recipe.at(step), step) for step in range(1, recipe.config.train.steps + 1)]


def rates(overrides):
    return by_step(f"optim.lr=1 optim.min_lr_ratio=0 {overrides}", lambda own, step: own.learning_rate(step))


@pytest.mark.parametrize(("tokens", "steps"), [("1", 1), ("640", 10), ("641", 11), ("6.4e7", 10**6)])
def test_tokens_are_rounded_up_to_a_whole_step(tokens, steps):
    assert small_config(f"train.tokens={tokens}").train.steps == steps


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("optim.schedule=constant", [1, 1, 1, 1]),
        ("optim.schedule=linear", [0.75, 0.5, 0.25, 0]),
        ("optim.schedule=cosine", [(2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4, 0]),
        ("optim.schedule=inverse_sqrt", [math.sqrt(2 / step) for step in (3, 4, 5, 6)]),
        ("optim.schedule=wsd optim.decay_steps=2", [1, 1, 0.5, 0]),
        ("optim.schedule=wsd optim.decay_tokens=128 optim.decay_shape=sqrt", [1, 1, 1 - 0.5**0.5, 0]),
        ("optim.schedule=wsd optim.decay_fraction=0.5 optim.decay_shape=cosine", [1, 0.75, 0.25, 0]),
    ],
)
def test_the_schedules_in_steps_and_in_tokens(keys, expected):
    for length in ("train.steps=6 optim.warmup_steps=2", "train.tokens=384 optim.warmup_tokens=128"):
        assert rates(f"{length} {keys}") == pytest.approx([0.5, 1, *expected], abs=1e-12)


def test_a_ramp_rises_evenly_and_the_rate_follows_the_tokens():
    keys = "train.start_batch=1 train.ramp_tokens=144 train.tokens=320 optim.warmup_steps=0 optim.schedule=linear"
    batches = by_step(keys, lambda own, _: own.batch)
    assert batches == [1, 1, 1, 2, 2, 3, 4, 4, 4]
    assert rates(keys) == pytest.approx([1 - sum(batches[:step]) / sum(batches) for step in range(1, 10)])


def test_a_stage_keeps_the_changes_of_those_before_and_may_restart_the_schedule():
    keys = (
        "train.steps=6 optim.warmup_steps=0 optim.schedule=linear stages.a.first_step=3 stages.a.restart_schedule=true "
        "stages.a.optim.lr=0.4 stages.b.first_step=5 stages.b.train.seq_len=32 stages.b.model.rope_base=1e6"
    )
    assert rates(keys) == pytest.approx([0.5, 0, 0.3, 0.2, 0.1, 0])
    assert by_step(keys, lambda own, step: own.tokens_after(step) // FULL_STEP) == [1, 2, 3, 4, 6, 8]
    assert by_step(keys, lambda own, _: own.config.model.rope_base)[3:5] == [small_config().model.rope_base, 1e6]


def test_the_papers_recipe_has_its_three_stages():
    recipe = Recipe(load_config(["experiment=paper_48b_full"]))
    recipe.check_layout(1024)
    ends = [each.tokens_after(each.last) for each in recipe.step_ranges]
    assert ends == pytest.approx([1e12, 1.4e12, 1.42e12], abs=2**23)
    assert [each.config.train.seq_len for each in recipe.step_ranges] == [4096, 4096, 32768]
    last = recipe.at(1).last
    assert recipe.at(last).learning_rate(last) == pytest.approx(recipe.at(last + 1).learning_rate(last + 1), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.start_batch=2", "needs both train.start_batch and train.ramp_tokens"),
        ("train.start_batch=1 train.ramp_tokens=99 train.micro_batch=2", "multiples of 2"),
        ("optim.decay_tokens=5", "is for optim.schedule=wsd"),
        ("train.tokens=1e18", "takes over"),
        ("stages.a.train.seq_len=32", "needs a first_step"),
        ("stages.a.first_step=5 stages.b.first_step=3", "must rise"),
        ("stages.a.first_step=5 stages.a.model.layers=4", "In stages.a, model.layers cannot change"),
        ("stages.a.first_step=5 stages.a.train.seq_lne=4", "seq_len"),
        ("stages.a.first_step=5 stages.a.parallel.pp=2", "In stages.a, .*parallel.pp=2"),
        ("data.sources={web:a} data.weights={wbe:1}", "names wbe, but the sources are: web"),
        ("data.sources={web:a} data.paths=[b]", "two ways to say one thing"),
    ],
)
def test_a_recipe_that_cannot_be_run_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        Recipe(small_config(overrides)).check_layout(1)


def test_a_stage_that_leaves_wsd_drops_its_decay():
    recipe = Recipe(load_config(["experiment=tiny_full", "train.steps=14", "optim.decay_steps=4"]))
    assert recipe.at(14).learning_rate(14) == pytest.approx(3e-4)
