"""The training loop."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from attnres_parallel.errors import InputError, RunError, require
from attnres_parallel.groups import Groups
from attnres_parallel.layout import Layout
from attnres_train.callbacks import Diagnose, Report, Save, Step, Validate
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.resume import changed_keys, check_resumable
from attnres_train.config.schema import Config
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import rows_of, training_batches, validation_batches
from attnres_train.diagnostics import gradient_norms
from attnres_train.engine import Engine, StepResult
from attnres_train.model.cost import training_flops_per_token
from attnres_train.monitor.hardware import peak_tflops
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.run_folder import record_failed_start
from attnres_train.progress import Progress

log = logging.getLogger(__name__)


def start_and_train(config: Config, layout: Layout, groups: Groups, corpus: Corpus) -> None:
    try:
        trainer = Trainer(config, layout, groups, corpus)
    except InputError:  # a refused command leaves the run as it was
        raise
    except BaseException as error:
        if groups.rank == 0:
            record_failed_start(Path(config.run.dir), str(error) or type(error).__name__)
        raise
    trainer.run()


class Trainer:
    def __init__(self, config: Config, layout: Layout, groups: Groups, corpus: Corpus) -> None:
        self.config, self.groups, self.corpus = config, groups, corpus
        self._require_same_data()
        self.engine = Engine(config, layout, groups)
        self._rows = rows_of(groups.data_rank, layout.dp, config.train.global_batch)
        self._checkpoints = Checkpoints(Path(config.run.dir) / "checkpoints", groups.control)
        self._flops_per_token = training_flops_per_token(config)
        self._peak_tflops = config.log.peak_tflops or peak_tflops(groups.device)
        epochs = config.train.steps * config.train.global_batch / len(corpus.training)
        log.info(f"Data: {len(corpus.training):,} samples ({epochs:.2f} epochs), {len(corpus.validation):,} held out")
        self.progress = self._resume_or_initialise()

    def run(self) -> None:
        train, progress = self.config.train, self.progress
        with self.groups.control.together():
            monitor = Monitor(self.config, progress.step) if self.groups.rank == 0 else None
        try:
            self._loop(monitor)
        except BaseException as error:
            if monitor:
                monitor.end("failed", progress.step, str(error) or type(error).__name__)
            raise
        if monitor and progress.step == train.steps:
            monitor.end("finished", progress.step, None)
            log.info(f"Finished at step {progress.step}. To train on, raise train.steps.")
        elif monitor:
            monitor.end("stopped", progress.step, f"train.stop_at={train.stop_at}")
            log.info(f"Stopped at step {progress.step}. To go on, run again without train.stop_at.")

    def _loop(self, monitor: Monitor | None) -> None:
        config, train, progress = self.config, self.config.train, self.progress
        with self.groups.control.together():
            count = config.eval.batches if config.eval.every else 0
            held_out = validation_batches(self.corpus.validation, count, train.global_batch, self._rows)
        callbacks: list[Callable[[Step], None]] = [
            Validate(self.engine, held_out),
            Diagnose(self.engine, monitor),
            Report(monitor, self.groups, config.log.every),
            Save(self.engine, self._checkpoints, self.corpus.description()),
        ]
        batches = training_batches(
            self.corpus.training, config.run.seed, progress.samples, train.global_batch, self._rows
        )

        while progress.step < train.last_step:
            started = time.perf_counter()
            with self.groups.control.together():
                batch = next(batches)
            result = self.engine.compute_gradients(batch)
            is_last, every = progress.step + 1 == train.last_step, config.diagnostics.every
            norms = gradient_norms(self.engine) if every and (is_last or (progress.step + 1) % every == 0) else None
            lr = config.optim.learning_rate(progress.step + 1, train.steps)
            self._apply(result, lr)
            if self.groups.device.type == "cuda":
                torch.cuda.synchronize()  # or the update would run on the callbacks' time
            progress.seconds += (seconds := time.perf_counter() - started)
            step = Step(progress, is_last, batch, norms, self._metrics(lr, result, seconds))
            for callback in callbacks:
                callback(step)

    def _apply(self, result: StepResult, lr: float) -> None:
        train, progress = self.config.train, self.progress
        if math.isfinite(result.grad_norm):
            self.engine.update(lr, result.grad_norm, progress.updates)
            progress.updates, progress.skipped_in_a_row = progress.updates + 1, 0
        elif progress.skipped_in_a_row < train.max_skipped_steps:
            progress.skipped_in_a_row += 1
            log.warning(f"Step {progress.step + 1} is skipped: its gradient norm is {result.grad_norm}.")
        else:
            raise RunError(
                f"The gradient norm is {result.grad_norm} at step {progress.step + 1}, after "
                f"train.max_skipped_steps={train.max_skipped_steps} such steps in a row. None of them was "
                "applied. Lower optim.lr, and run again from the last checkpoint."
            )
        progress.step += 1
        progress.samples += train.global_batch
        progress.tokens += train.global_batch * train.seq_len

    def _metrics(self, lr: float, result: StepResult, seconds: float) -> dict[str, float]:
        train, progress, pipeline = self.config.train, self.progress, self.engine.pipeline
        speed = train.global_batch * train.seq_len / seconds
        metrics = {
            "step": progress.step,
            "tokens": progress.tokens,
            "flops": progress.tokens * self._flops_per_token,
            "seconds": progress.seconds,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "skipped_steps": progress.step - progress.updates,
            "tokens_per_second": speed,
            "tflops_per_rank": speed * self._flops_per_token / self.groups.world.size() / 1e12,
            "pipeline_bytes": result.pipeline_bytes,
            "pipeline_bytes_uncached": sum(
                pipeline.step_bytes(pipeline.plan.uncached_tensors, self.engine.dtype.itemsize)
            ),
        }
        if self._peak_tflops:
            metrics["mfu"] = metrics["tflops_per_rank"] / self._peak_tflops
        if result.largest_logit is not None:
            metrics["max_attention_logit"] = result.largest_logit
        if result.expert_load:
            metrics["expert_load_min"], metrics["expert_load_max"] = result.expert_load
            metrics["balance_loss"] = result.imbalance * self.config.model.moe.balance_weight
        return metrics

    def _require_same_data(self) -> None:
        """With a stale copy on one node, one stage would score another's tokens against the wrong labels."""
        control = self.groups.control
        first = control.from_rank(0, self.corpus.fingerprints)
        with control.together():
            for prefix, fingerprint in self.corpus.fingerprints.items():
                require(
                    fingerprint == first[prefix],
                    f"{prefix}.bin holds other tokens on rank {control.rank} than on rank 0. Copy it to every node again.",
                )

    def _resume_or_initialise(self) -> Progress:
        manifest = self._checkpoints.load_newest(
            self.engine.shards(with_copies=True),
            check=lambda manifest: check_resumable(manifest, self.config, self.corpus.description()),
        )
        if manifest is None:
            log.info(f"Starting a new run in {self.config.run.dir}")
            self.engine.initialise()
            return Progress()
        log.info(f"Resuming {self.config.run.dir} after step {manifest.progress.step}")
        for key, (old, new) in changed_keys(manifest, self.config).items():
            log.info(f"  {key} changes from {old} to {new}")
        self.engine.optimizer.publish()
        return manifest.progress
