"""The lines that a user watches."""

import logging
import sys
from datetime import timedelta
from typing import TextIO

from attnres_parallel.runtime.errors import ON_ALL_RANKS
from attnres_parallel.runtime.layout import Layout
from attnres_train.config.secrets import concealed
from attnres_train.residual.config import ResidualConfig
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs

log = logging.getLogger(__name__)


class _Concealing(logging.Formatter):
    """Formats a log record with a reference in the place of each secret."""

    def format(self, record: logging.LogRecord) -> str:
        return str(concealed(super().format(record)))


def start_logging(rank: int, stream: TextIO | None = None) -> None:
    """Rank 0 tells the whole story. The others add only the warnings that are their own."""
    handler = logging.StreamHandler(stream or (sys.stderr if rank else sys.stdout))
    handler.setFormatter(_Concealing(f"rank {rank}: %(message)s" if rank else "%(message)s"))
    if rank:
        handler.setLevel(logging.WARNING)
        handler.addFilter(lambda record: not ON_ALL_RANKS.items() <= vars(record).items())
    package = logging.getLogger("attnres_train")
    package.handlers = [handler]
    package.setLevel(logging.INFO)
    package.propagate = False
    logging.raiseExceptions = False  # if the reader of stdout has gone, as `tee` does on Ctrl-C


def describe_model(config: Config) -> str:
    costs = part_costs(config)
    residual = config.residual
    blocks = -(-config.model.sublayers // residual.block_size)
    detail = f" ({blocks} block(s) of up to {residual.block_size} sublayers)" if residual.name == "block" else ""
    chosen = {key: value for key, value in vars(residual).items() if value != getattr(ResidualConfig, key)}
    options = "".join(
        f", {key}={value}"
        for key, value in chosen.items()
        if key not in ("name", "block_size", "kernels", "_target_", "like_sum")
    )
    return (
        f"Model: {config.model.layers} layers, {sum(cost.parameters for cost in costs):,} parameters, "
        f"{sum(cost.active for cost in costs):,} active; residual={residual._target_ or residual.name}{detail}{options}"
    )


def describe_layout(layout: Layout) -> str:
    if (config := layout.config).engine == "deepspeed":
        engine = f"DeepSpeed ZeRO stage {config.zero_stage}, offload={config.offload}"
        return f"Layout: {layout.world} rank(s) as dp={layout.dp}, cp={config.cp}; {engine}"
    sizes = ", ".join(f"{key}={getattr(layout.config, key)}" for key in ("tp", "cp", "ep", "pp"))
    return f"Layout: {layout.world} rank(s) as dp={layout.dp}, {sizes} x {layout.chunks} chunk(s), {layout.schedule}"


def format_bytes(count: float) -> str:
    unit = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**unit:.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][unit]}"


class Console:
    """Prints a line for each logged step, and a summary at the end."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def show_step(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        parts = [
            f"step {step:>{len(str(self._steps))}}/{self._steps}",
            f"loss {metrics['loss']:.4f}",
            f"grad norm {metrics['grad_norm']:.2f}",
            f"lr {metrics['lr']:.1e}",
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
        ]
        if "mfu" in metrics:
            parts.append(f"MFU {metrics['mfu']:.1%}")
        parts.append(format_bytes(metrics["memory_gib"] * 2**30))
        if "expert_load_max" in metrics:
            parts.append(f"expert load {metrics['expert_load_min']:.2f}-{metrics['expert_load_max']:.2f}")
        if "perf/seconds_left" in metrics:
            parts.append(f"{timedelta(seconds=round(metrics['perf/seconds_left']))} left")
        if "val_loss" in metrics:
            parts.append(f"val loss {metrics['val_loss']:.4f}")
        log.info(" | ".join(parts))

    def show_summary(self, metrics: dict[str, float]) -> None:
        if "val_loss" in metrics:
            log.info(f"Validation loss: {metrics['val_loss']:.4f} nats a token")
        if uncached := metrics["pipeline_bytes_uncached"]:
            sent = metrics["pipeline_bytes"]
            baseline = f"{format_bytes(uncached)} uncached ({sent / uncached:.0%})"
            log.info(f"Pipeline bytes sent a step: {format_bytes(sent)}, against {baseline}")
