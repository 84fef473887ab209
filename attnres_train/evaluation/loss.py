"""Loss, perplexity and bits per byte, by the training forward pass."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch.nn.functional import pad

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.errors import require
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.evaluation.sources import Selection
from attnres_train.inference.launch import batched, share
from attnres_train.inference.model import DivergedError, Model
from attnres_train.kernels.documents import Documents
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import Sequences


def measure_loss(
    model: Model, selections: Sequence[Selection], batch: int, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """The figures on rank 0, and nothing on the others. Without a tokenizer there are no bits per byte."""
    sums = {}
    for selection in selections:
        batches = batched(range(len(selection)), batch)
        read = partial(_read, selection, tokenizer, model)
        sums[selection.name] = np.sum(share(model.groups, batches, partial(_sums, model, tokenizer), read), 0)
    if model.groups.rank:
        return {}
    for name, (_, tokens, _) in sums.items():
        require(tokens, f"The samples of {name} have no token of an answer to score. Raise --seq-len or --limit.")
    # Each source counts by its whole size, however much of it was scored.
    weights = [selection.tokens / sums[selection.name][1] for selection in selections]
    nats, tokens, text_bytes = (statistics.fmean(column, weights) for column in zip(*sums.values(), strict=True))
    overall = _figures(nats, tokens, text_bytes) | {"tokens": int(sum(source_sums[1] for source_sums in sums.values()))}
    return overall | {"sources": {name: _figures(*source_sums.tolist()) for name, source_sums in sums.items()}}


def format_losses(results: dict[str, Any]) -> str:
    rows = [*results["sources"].items(), *([("all", results)] if len(results["sources"]) > 1 else [])]
    columns = {"tokens": "tokens", "loss": "loss", "perplexity": "perplexity", "bits_per_byte": "bits/byte"}
    cells = [[name, *map(row.get, columns)] for name, row in rows]
    formats = ["", "", ".4f", ".5g", ".4f"]
    return tabulate(cells, ["data", *columns.values()], "plain", formats, ",", missingval="-", disable_numparse=[0])


def _figures(nats: float, tokens: float, text_bytes: float) -> dict[str, float | None]:
    loss = nats / tokens
    bits = nats / math.log(2) / text_bytes if text_bytes > 0 else None  # NaN if some text is unknown
    perplexity = math.exp(min(loss, 709))  # the largest that a float holds
    return {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": int(tokens)}


def _read(selection: Selection, tokenizer: Tokenizer | None, model: Model, numbers: Sequence[int]) -> Batch:
    batch = _padded([samples.read(index) for samples, index in map(selection.sample, numbers)], model)
    require(
        not tokenizer or batch.labels.max() < tokenizer.vocab_size,
        f"{selection.name} holds id {int(batch.labels.max())}, which the tokenizer lacks. Correct --tokenizer.",
    )
    return batch


@torch.no_grad()
def _sums(model: Model, tokenizer: Tokenizer | None, batch: Batch) -> tuple[float, int, float]:
    """Nats, scored tokens, and the bytes that these stand for."""
    device = model.groups.device
    documents = (
        Documents.starting_at(batch.starts, device)
        if model.config.data.separate_documents or batch.starts.any()
        else None
    )
    microbatch = Microbatch.of(
        batch.tokens.to(device), batch.labels.to(device), Sequences(len(batch.tokens), documents)
    )
    nats = model.stage(DepthState(), microbatch, AuxOutputs()).losses.objective.item()
    if not math.isfinite(nats):
        raise DivergedError
    is_scored = batch.labels != UNSCORED
    previous, labels = batch.tokens[is_scored].numpy(), batch.labels[is_scored].numpy()
    return nats, len(labels), tokenizer.text_bytes(previous, labels) if tokenizer else 0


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
