"""The row that a step adds to `metrics.jsonl`. docs/monitoring.md defines each name."""

from collections import Counter

import torch

from attnres_parallel.runtime.errors import require
from attnres_train.checkpoint.progress import Progress
from attnres_train.data.batch import Batch
from attnres_train.kernels.documents import Documents
from attnres_train.monitor.hardware import peak_tflops
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.recipe import StepRange
from attnres_train.training.engine import Engine, StepResult

# How the names that callbacks add to the row begin.
_OF_CALLBACKS = ("val_", "data/", "perf/", "eval/", "train/mean_loss", "memory_gib", "depth_entropy")


class StepMetrics:
    """Turns a step's result into named figures."""

    def __init__(self, engine: Engine) -> None:
        self._config = engine.config
        self._ranks = engine.groups.world.size()
        pipeline = engine.pipeline
        self._flops_per_token = training_flops_per_token(self._config)
        self._groups = engine.groups
        self._replicas = self._ranks // (engine.groups.pp.size() * engine.groups.tp_cp.size())
        self._peak_tflops = self._config.log.peak_tflops or peak_tflops(engine.groups.device)
        self._uncached_bytes = sum(pipeline.step_bytes(pipeline.plan.uncached_tensors, engine.dtype.itemsize))

    def flops_of(self, batch: Batch) -> float:
        """Returns the whole step's FLOPs, given this rank's rows. Attention counts only within documents."""
        model, train = self._config.model, self._config.train
        flops = float(batch.tokens.numel() * self._replicas * self._flops_per_token)
        if not self._config.data.separate_documents:
            return flops
        lengths = Counter(Documents.starting_at(batch.starts, torch.device("cpu")).host_bounds.diff().tolist())
        kinds = Counter(map(model.kind, range(model.sublayers)))
        kinds[model.last_layer[0].name] += model.mtp_layers
        unseen = sum(
            kinds[spec.name] * count * length * (spec.mixing_flops(train.seq_len) - spec.mixing_flops(length))
            for spec in model.specs
            for length, count in lengths.items()
        )
        return flops - 3 * self._groups.device_control.total(unseen) * self._replicas / self._ranks

    def of(
        self, progress: Progress, result: StepResult, step_range: StepRange, flops: float, seconds: float
    ) -> dict[str, float]:
        metrics = {
            "step": progress.step,
            "tokens": progress.tokens,
            "flops": progress.flops,
            "seconds": progress.seconds,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": step_range.learning_rate(progress.step),
            "skipped_steps": progress.step - progress.updates,
            "tokens_per_second": step_range.step_tokens / seconds,
            "tflops_per_rank": flops / seconds / self._ranks / 1e12,
            "pipeline_bytes": result.pipeline_bytes,
            "pipeline_bytes_uncached": self._uncached_bytes * step_range.batch // self._config.train.global_batch,
            "train/global_batch": step_range.batch,
            "train/seq_len": self._config.train.seq_len,
        }
        if self._peak_tflops:
            metrics["mfu"] = metrics["tflops_per_rank"] / self._peak_tflops
        for name in result.metrics:
            is_ours = name in metrics or name.startswith(_OF_CALLBACKS)
            require(not is_ours, f"add_loss cannot use the name {name}, which is one of our metrics. Choose another.")
        return metrics | result.metrics
