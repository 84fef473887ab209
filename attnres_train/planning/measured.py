"""The speeds that `attnres tune` measures and `attnres plan --cluster` reads: the file `cluster.json`."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import Count, NonNegative, Positive, as_plain, build
from attnres_train.files.disk import require_format

FORMAT_VERSION = 1


@dataclass(frozen=True)
class GemmSpeeds:
    """FLOP/s of a square weight's three GEMMs, for each number of rows and each width."""

    rows: tuple[Count, ...]
    widths: tuple[Count, ...]
    flops: tuple[tuple[Positive, ...], ...]

    def __post_init__(self) -> None:
        require(
            self.rows and self.widths and [len(row) for row in self.flops] == [len(self.widths)] * len(self.rows),
            "A table of GEMM speeds needs a figure for each of its rows and widths.",
        )

    def at(self, rows: float, inputs: float, outputs: float) -> float:
        """Interpolated in logarithms. Below the table a GEMM gets no shorter, and above it no faster."""
        width = math.sqrt(inputs * outputs)
        by_rows = [np.interp(math.log(width), np.log(self.widths), np.log(row)) for row in self.flops]
        speed = math.exp(np.interp(math.log(rows), np.log(self.rows), by_rows))
        return speed * min(1, rows / self.rows[0]) * min(1, width / self.widths[0]) ** 2


@dataclass(frozen=True)
class StepFit:
    """What a real step took beyond its GEMMs, attention and collectives, in terms that carry over to other sizes."""

    keys: tuple[str, ...]  # as `key=value`, those of that step which the simulation knows only through this fit
    launch_seconds: NonNegative  # the host's time for a GEMM and the small operations around it
    activation_trips: NonNegative  # how often each GEMM's input and output pass through memory in those operations
    update_seconds: NonNegative  # the part of an update that does not grow with the model
    update_trips: NonNegative  # an update's traffic, against the least that it needs


@dataclass(frozen=True)
class Measured:
    """One rank's speeds while all ranks work, in FLOPs, bytes and seconds. A link that the job lacked is None."""

    device: Literal["cpu", "cuda"]
    name: str
    dtype: Literal["float32", "bfloat16"]
    world: Count
    node_gpus: Count
    memory_bytes: Positive
    peak_flops: Positive
    dense_gemms: GemmSpeeds
    grouped_gemms: GemmSpeeds  # by the rows of one expert
    attention_flops: Positive
    memory_speed: Positive
    node_link: Positive | None = None
    network_link: Positive | None = None
    latency: NonNegative | None = None
    fits: tuple[StepFit, ...] = ()
    # By `train.recompute`, how much more of the host's time a GEMM takes under the hooks of recomputation.
    launch_factors: dict[str, Positive] = field(default_factory=dict)

    def fit_for(self, is_compiled: bool) -> StepFit | None:
        """The one with that `train.compile` if there is one, and otherwise any."""
        return min(self.fits, key=lambda fit: ("train.compile=true" in fit.keys) != is_compiled, default=None)

    def as_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | as_plain(self), indent=1)


def read_measured(path: Path) -> Measured:
    """`path` is the file, or the folder that `tune` wrote it into."""
    path = path / "cluster.json" if path.is_dir() else path
    way_out = "Give the cluster.json that `attnres tune` wrote."
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"--cluster {path} cannot be read: {error.strerror}. {way_out}") from None
    except ValueError as error:
        raise InputError(f"--cluster {path} is no JSON: {error}. {way_out}") from None
    require(
        isinstance(values, dict) and isinstance(values.get("format_version"), int) and "dense_gemms" in values,
        f"--cluster {path} holds no measured speeds. {way_out}",
    )
    require_format(path, values.pop("format_version"), FORMAT_VERSION)
    try:
        return build(Measured, values)
    except InputError as error:
        raise InputError(f"In --cluster {path}: {error}") from None
