"""Loss, perplexity and bits per byte, by the training forward pass."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tabulate import tabulate
from torch.nn.functional import pad

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.evaluation.sources import Selection
from attnres_train.inference.launch import batched, share
from attnres_train.inference.model import NOT_FINITE, Model
from attnres_train.kernels.documents import Documents
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import AuxOutputs, Sequences


def measure_loss(
    model: Model, selections: Sequence[Selection], batch: int, byte_lengths: NDArray[np.int64] | None
) -> dict[str, Any]:
    """The figures on rank 0, and nothing on the others. Without `byte_lengths` there are no bits per byte."""
    sums = {}
    for selection in selections:
        batches = batched(range(len(selection)), batch)
        sums[selection.name] = np.sum(share(model.groups, batches, partial(_sums, model, selection, byte_lengths)), 0)
    if model.groups.rank:
        return {}
    # Each source counts by its whole size, however much of it was scored.
    weights = [selection.tokens / sums[selection.name][1] for selection in selections]
    nats, tokens, text_bytes = (statistics.fmean(column, weights) for column in zip(*sums.values(), strict=True))
    overall = _figures(nats, tokens, text_bytes) | {"tokens": int(sum(own[1] for own in sums.values()))}
    return overall | {"sources": {name: _figures(*own.tolist()) for name, own in sums.items()}}


def format_losses(results: dict[str, Any]) -> str:
    rows = [*results["sources"].items(), *([("all", results)] if len(results["sources"]) > 1 else [])]
    columns = {"tokens": "tokens", "loss": "loss", "perplexity": "perplexity", "bits_per_byte": "bits/byte"}
    cells = [[name, *map(row.get, columns)] for name, row in rows]
    formats = ["", "", ".4f", ".5g", ".4f"]
    return tabulate(cells, ["data", *columns.values()], "plain", formats, ",", missingval="-", disable_numparse=[0])


def _figures(nats: float, tokens: float, text_bytes: float) -> dict[str, float | None]:
    loss = nats / tokens
    bits = nats / math.log(2) / text_bytes if text_bytes else None
    perplexity = math.exp(min(loss, 709))  # the largest that a float holds
    return {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": int(tokens)}


@torch.no_grad()
def _sums(
    model: Model, selection: Selection, byte_lengths: NDArray[np.int64] | None, numbers: Sequence[int]
) -> tuple[float, int, int]:
    """Nats, scored tokens, and the bytes that these stand for."""
    device = model.groups.device
    batch = _padded([samples.read(index) for samples, index in map(selection.sample, numbers)], model)
    documents = Documents.starting_at(batch.starts, device) if model.config.data.separate_documents else None
    microbatch = Microbatch(batch.tokens.to(device), batch.labels.to(device), Sequences(len(numbers), documents))
    nats = model.stage(DepthState(), microbatch, AuxOutputs()).loss_sum.item()
    if not math.isfinite(nats):
        raise RunError(NOT_FINITE)
    labels = batch.labels[batch.labels != UNSCORED].numpy()
    if byte_lengths is None:
        return nats, len(labels), 0
    if labels.max() >= len(byte_lengths):
        raise InputError(f"{selection.name} holds id {labels.max()}, which the tokenizer lacks. Correct --tokenizer.")
    return nats, len(labels), int(byte_lengths[labels].sum())


def _padded(sequences: list[Batch], model: Model) -> Batch:
    """To one length that tensor parallelism can split."""
    length = max(sequence.tokens.shape[1] for sequence in sequences)
    length += -length % model.groups.tp.size()
    return Batch(
        *(
            torch.cat([pad(row, (0, length - row.shape[1]), value=filler) for row in rows])
            for rows, filler in zip(zip(*sequences, strict=True), (0, UNSCORED, False), strict=True)
        )
    )
