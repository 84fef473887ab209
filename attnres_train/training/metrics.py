"""The row that a step adds to `metrics.jsonl`. docs/monitoring.md defines each name."""

from collections import Counter

import torch

from attnres_train.checkpoint.progress import Progress
from attnres_train.data.batch import Batch
from attnres_train.kernels.documents import Documents
from attnres_train.monitor.hardware import peak_tflops
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training.engine import Engine, StepResult


class StepMetrics:
    """Turns a step's result into named figures."""

    def __init__(self, engine: Engine) -> None:
        self._config = engine.config
        self._ranks = engine.groups.world.size()
        pipeline = engine.pipeline
        self._flops_per_token = training_flops_per_token(self._config)
        self._groups = engine.groups
        self._peak_tflops = self._config.log.peak_tflops or peak_tflops(engine.groups.device)
        self._uncached_bytes = sum(pipeline.step_bytes(pipeline.plan.uncached_tensors, engine.dtype.itemsize))

    def flops_of(self, batch: Batch) -> float:
        """Of the whole step, given this rank's rows. Attention counts only the scores within a document."""
        model, train = self._config.model, self._config.train
        flops = float(train.global_batch * train.seq_len * self._flops_per_token)
        if not self._config.data.separate_documents:
            return flops
        lengths = Counter(Documents.starting_at(batch.starts, torch.device("cpu")).host_bounds.diff().tolist())
        kinds = Counter(map(model.kind, range(model.sublayers)))
        unseen = sum(
            kinds[spec.name] * count * length * (spec.mixing_flops(train.seq_len) - spec.mixing_flops(length))
            for spec in model.specs
            for length, count in lengths.items()
        )
        replica_ranks = self._groups.pp.size() * self._groups.tp_cp.size()  # which all have these rows
        return flops - 3 * self._groups.control.total(unseen) / replica_ranks

    def of(self, progress: Progress, result: StepResult, lr: float, flops: float, seconds: float) -> dict[str, float]:
        speed = self._config.train.global_batch * self._config.train.seq_len / seconds
        metrics = {
            "step": progress.step,
            "tokens": progress.tokens,
            "flops": progress.flops,
            "seconds": progress.seconds,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "skipped_steps": progress.step - progress.updates,
            "tokens_per_second": speed,
            "tflops_per_rank": flops / seconds / self._ranks / 1e12,
            "pipeline_bytes": result.pipeline_bytes,
            "pipeline_bytes_uncached": self._uncached_bytes,
        }
        if self._peak_tflops:
            metrics["mfu"] = metrics["tflops_per_rank"] / self._peak_tflops
        if result.largest_logit is not None:
            metrics["max_attention_logit"] = result.largest_logit
        if result.expert_load:
            metrics["expert_load_min"], metrics["expert_load_max"] = result.expert_load
            metrics["balance_loss"] = result.aux_loss * self._config.model.moe.balance_weight
        return metrics
