"""Validation during training."""

import math
import statistics

from attnres_train.data.corpus import short_hash
from attnres_train.data.loader import validation_batches
from attnres_train.training.callbacks.base import TrainerCallback, is_multiple
from attnres_train.training.period import Period
from attnres_train.training.step import Step


class Validate(TrainerCallback):
    """Adds the validation loss to the step's metrics."""

    def __init__(self, period: Period) -> None:
        self._period = period
        config, corpus, engine = period.config, period.corpus, period.engine
        rows = engine.rows(config.train.global_batch)
        sources = corpus.validation if config.eval.every else {}
        counts = {
            name: min(len(samples), config.eval.samples_each(len(sources), config.train))
            for name, samples in sources.items()
        }
        self._data = corpus.validation_id
        is_separate = bool(config.data.separate_documents)
        self._set = short_hash((self._data, config.train.seq_len, sorted(counts.values()), is_separate))
        self._is_named = bool(config.data.val_sets)
        self._packed = {name for name, samples in sources.items() if any(file.mask for file, _ in samples.spans)}
        self._sizes = {name: samples.tokens for name, samples in sources.items()}
        with engine.groups.control.error_guard():
            self._batches = {
                name: validation_batches(samples, counts[name], config.train.global_batch, rows)
                for name, samples in sources.items()
            }

    def after_step(self, step: Step) -> None:
        is_time = is_multiple(step.number, self._period.config.eval.every) and not step.stop_reason
        if not (self._batches and (step.is_planned_end or is_time)):
            return
        self._period.use_long_timeout()
        losses = {name: self._loss_on(name) for name in self._batches}
        step.metrics["val_loss"] = statistics.fmean(losses.values(), self._sizes.values())
        step.metrics["val_set"] = self._set
        step.metrics["val_data"] = self._data
        if len(losses) > 1 or self._is_named:
            step.metrics |= {f"val_loss/{name}": loss for name, loss in losses.items()}
        step.has_news = True

    def _loss_on(self, name: str) -> float:
        scored = [self._period.engine.evaluate(batch, name in self._packed) for batch in self._batches[name]]
        tokens = sum(count for _, count in scored)
        return sum(nats for nats, _ in scored) / tokens if tokens else math.nan
