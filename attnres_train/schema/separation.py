"""Turns `data.separate_documents` on for the steps that train on data with a loss mask, and for no others."""

from collections.abc import Mapping
from dataclasses import replace

from attnres_parallel.runtime.errors import require
from attnres_train.config.typed import FrozenDict
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.schema.sections import RecipeStage

KEY = "separate_documents"


def with_documents_separated(config: Config, masked: Mapping[int, str]) -> Config:
    """`masked` has the number and the entry of each source with a mask. An explicit `false` in their way is refused."""
    recipe = Recipe(config)
    first = max((period.until_step for period in config.history.earlier), default=0) + 1
    phases = [phase.first_step or recipe.step_with(phase.after_tokens or 0) for phase in config.data.phases]
    steps = {first, *(step_range.first for step_range in recipe.step_ranges), *phases}
    result = config
    for step in sorted(step for step in steps if first <= step <= recipe.config.train.steps):
        step_range = recipe.at(step)
        explicit = step_range.config.data.separate_documents
        entries = [masked[number] for number in masked if _is_drawn(number, recipe, step)]
        require(
            not entries or explicit is not False,
            f"{', '.join(entries)} has a loss mask, so from step {step} on attention must stay within its documents, "
            f"but data.{KEY}=false. Set it to true in that stage, or set data.{KEY}=null for the run to choose.",
        )
        begins_stage = step == first or recipe.at(step - 1).stage != step_range.stage
        is_on = bool(Recipe(result).at(step).config.data.separate_documents)
        if explicit is not None or is_on == bool(entries) or not (entries or begins_stage):
            continue
        if not begins_stage:
            result = _with_new_stage(result, recipe, step)
        elif step_range.stage:
            name = list(config.stages)[step_range.stage - 1]
            stage = replace(config.stages[name], data=FrozenDict(config.stages[name].data | {KEY: bool(entries)}))
            result = replace(result, stages=FrozenDict(result.stages | {name: stage}))
        else:
            result = replace(result, data=replace(result.data, separate_documents=True))
    return result


def _is_drawn(number: int, recipe: Recipe, step: int) -> bool:
    step_range = recipe.at(step)
    data = step_range.config.data
    tokens = range(step_range.tokens_after(step - 1), step_range.tokens_after(step))
    counts = [tokens.start, *(phase.after_tokens for phase in data.phases if (phase.after_tokens or -1) in tokens)]
    return any(
        weights is None or weights[number] for weights in (data.weights_at(step, count or 0) for count in counts)
    )


def _with_new_stage(config: Config, recipe: Recipe, step: int) -> Config:
    """A phase brings the source in, but only a stage can change how attention is computed."""
    stage = RecipeStage(first_step=step, data=FrozenDict({KEY: True}))
    if any(stage.after_tokens for stage in config.stages.values()):
        stage = replace(stage, first_step=None, after_tokens=recipe.at(step).tokens_after(step - 1))
    stages = [*config.stages.items(), (f"{KEY}_{step}", stage)]
    return replace(
        config, stages=FrozenDict(sorted(stages, key=lambda item: item[1].first_step or item[1].after_tokens or 0))
    )
