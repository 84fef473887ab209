"""What is built for the steps that share one configuration. A stage of the recipe builds it anew."""

import gc
from dataclasses import replace
from pathlib import Path

import torch

from attnres_parallel.runtime.errors import require
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.saver import Saver
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.typed import as_plain
from attnres_train.data.corpus import Corpus
from attnres_train.data.position import Splits
from attnres_train.data.tokenizer_files import TokenizerArchive
from attnres_train.schema.recipe import Recipe
from attnres_train.training.engine import Engine
from attnres_train.training.job import Job
from attnres_train.training.sources import open_corpus
from attnres_train.training.tokenizer import archive_for


class Period:
    """The data, the engine and the saver with which a run takes `step`. The engine's weights are not yet set."""

    def __init__(
        self, job: Job, recipe: Recipe, step: int, past: Splits | None = None, inherited: TokenizerArchive | None = None
    ) -> None:
        """`past` is how the weights have used files so far, and `inherited` is their tokenizer, on rank 0."""
        release_memory(job.device)  # of the period before
        self._watchdog = job.watchdog
        self.recipe = recipe
        self.config = config = recipe.at(step).config
        with job.control.error_guard():
            recipe.check_layout(job.control.group.size(), step)
            self.corpus = open_corpus(config, recipe, past)
            self.corpus.splits(())  # reads each file now, since a run must be able to save after one has failed
            archive = archive_for(self.corpus, inherited or TokenizerArchive()) if job.control.rank == 0 else None
        self.archive = job.control.from_rank(0, archive)
        _require_same_data(job, self.corpus)
        self.engine = Engine(config, *job.begin(config))
        keys = config.checkpoint
        checkpoints = Checkpoints(
            Path(config.run.dir),
            job.background_control,
            keys.dir,
            recipe.stage_ends,
            keys.for_good_every,
            archive.to_bytes() if archive else b"",
        )
        self.saver = Saver(checkpoints, self.engine.shards(with_copies=False), job.control)

    def use_long_timeout(self) -> None:
        """Call it ahead of work that may take much longer than a step."""
        self._watchdog.expect_progress_within(self.config.run.slow_timeout_seconds)

    def manifest(self, progress: Progress) -> Manifest:
        progress = replace(progress, splits=self.corpus.splits(progress.data.tokens))
        return Manifest(progress, as_plain(self.recipe.config), self.corpus.description(), chunks=[])


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _require_same_data(job: Job, corpus: Corpus) -> None:
    """With a stale copy on one node, one stage would score another's tokens against the wrong labels."""
    first = job.control.from_rank(0, corpus.fingerprints)
    with job.control.error_guard():
        for entry, fingerprint in corpus.fingerprints.items():
            require(
                fingerprint == first[entry],
                f"{entry}.bin holds other tokens on rank {job.control.rank} than on rank 0. Copy it there again.",
            )
