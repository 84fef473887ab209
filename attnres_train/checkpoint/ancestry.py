"""Which checkpoints are related. The mean of unrelated weights is no model, since their units do not correspond."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.checkpoint.places import find_checkpoint
from attnres_train.checkpoint.storage import Manifest
from attnres_train.checkpoint.trained import Trained
from attnres_train.files.remote import any_path

_MOST_GENERATIONS = 16


def ancestor_of(manifest: Manifest, generations: int = _MOST_GENERATIONS) -> str:
    """Its `Progress.ancestor`. For format version 1, its keys tell as much as they can."""
    if manifest.progress.ancestor:
        return manifest.progress.ancestor
    keys = manifest.config["checkpoint"]
    if not (origin := keys.get("fork_from") or keys.get("init_from")):
        return f"{manifest.config['run']['dir']} with seed {manifest.config['run']['seed']}"
    with suppress(InputError, RunError):
        if generations and (parent := find_checkpoint(any_path(origin))):
            return ancestor_of(Manifest.read(parent), generations - 1)
    return model_as_ancestor(origin)


def model_as_ancestor(name: str) -> str:
    """For a Hugging Face name or folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def require_related(one: Trained, other: Trained) -> None:
    is_recorded = one.manifest.progress.ancestor and other.manifest.progress.ancestor
    require(
        ancestor_of(one.manifest) == ancestor_of(other.manifest)
        or (not is_recorded and one.path.parent == other.path.parent and one.config.run.seed == other.config.run.seed),
        f"{one.path} and {other.path} were trained from different starts, so their mean would be far worse than "
        "either. Average checkpoints of one run, of its forks, or of runs that began from the same weights.",
    )


def require_neighbours(newest_first: list[Trained]) -> None:
    """For `--last`: those that pruning has left of a run are not always the last that it saved."""
    every = newest_first[0].config.checkpoint.keep_every
    if every and all(checkpoint.manifest.progress.step % every == 0 for checkpoint in newest_first):
        interval = every
    else:
        interval = newest_first[0].config.checkpoint.every
    for later, earlier in pairwise(newest_first):
        last, first = later.manifest.progress, earlier.manifest.progress
        delay = (last.step - first.step) - (last.updates - first.updates)  # a skipped step puts a save off
        has_gap = interval and (last.step - delay - 1) // interval > first.step // interval
        is_same_stage = later.recipe.at(first.step).stage == later.recipe.at(last.step).stage
        require(
            is_same_stage and not has_gap,
            f"--last {len(newest_first)} would take {earlier.path}, which "
            f"{'is not the save before' if is_same_stage else 'belongs to an earlier stage than'} step {last.step}. "
            "Lower it, or name the checkpoints one by one.",
        )
