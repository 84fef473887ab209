"""What a step minimises: the labels, the scale of each loss, and the named terms.

Shapes: B sequences, S positions, D depths. The first depth is the next token, and multi-token prediction adds others.
Each term is divided once, by a count over the whole job, so gradients are only ever summed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from attnres_parallel.pipeline.executor import OnProgress
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.stage import Microbatch, StageHooks
from attnres_train.model.sublayer import Sequences
from attnres_train.model.transformer import Transformer

_UNSCORED = -1  # as is any negative label


class Targets(NamedTuple):
    """This rank's positions of a batch, on the device."""

    tokens: Tensor  # [B, D, S]
    labels: Tensor  # [B, D, S]
    scored: Tensor  # [D]: the number of labels that count, over the whole job


def make_targets(
    model: Transformer, tokens: Tensor, labels: Tensor, starts: Tensor | None, is_training: bool
) -> Targets:
    """Takes whole sequences [B, S]. Given the `starts` of documents, no depth predicts beyond its own document."""
    further = model.config.mtp_layers if is_training else 0
    tokens = _ahead(tokens, further, 0)
    labels = _ahead(labels, further, _UNSCORED)
    if further and starts is not None:
        documents = _ahead(starts.cumsum(1), further, 0)
        labels = labels.where(documents == documents[:, :1], _UNSCORED)
    groups = model.groups
    tokens, labels = (rows.chunk(groups.cp.size(), 2)[groups.cp.rank()].to(groups.device) for rows in (tokens, labels))
    return Targets(tokens, labels, all_reduce((labels >= 0).sum((0, 2)), groups.dp_cp))


def _ahead(rows: Tensor, further: int, filler: int) -> Tensor:
    """Returns [B, D, S]: the rows as they are, and as they go on one, two and more positions later."""
    return pad(rows, (0, further), value=filler).unfold(1, rows.shape[1], 1)


class Objective:
    """Runs this rank's stages on the microbatches of one batch, and sums their losses. It never reads a value back."""

    def __init__(
        self,
        model: Transformer,
        targets: Targets,
        sequences: Sequence[Sequences],
        wait_for: Callable[[nn.Module], None],
        is_training: bool,
    ) -> None:
        """`sequences` has an entry for each microbatch. `wait_for` is called before a module's weights are used."""
        self._model = model
        self._wait_for = wait_for
        self._scored = targets.scored.clamp(min=1)
        scales = self._loss_scales() if is_training else None
        rows, depths = sequences[0].batch, targets.labels.shape[1]
        parts = zip(targets.tokens.split(rows), targets.labels.split(rows), sequences, strict=True)
        self.microbatches = [Microbatch(*part, scales) for part in parts]

        groups = model.groups
        replicas = groups.tp_cp_dp.size() // groups.tp_cp.size()
        self._empty = AuxOutputs(
            step_sequences=len(targets.tokens) * replicas, step_passes=len(sequences) * groups.tp_cp_dp.size()
        )
        # For each microbatch, as in `Losses.sums`.
        self._head_sums = torch.zeros(len(sequences), 2, depths, rows, dtype=torch.float64, device=groups.device)
        self._added: dict[str, list[Tensor]] = defaultdict(list)

    def __call__(
        self, stage: int, microbatch: int, state: DepthState, progress: OnProgress
    ) -> tuple[DepthState, Tensor | None]:
        """This is the runner's `StageFunction`."""
        batch = self.microbatches[microbatch]
        aux = self._empty.fork()
        state, head = self._model.stage(stage)(state, batch, aux, StageHooks(self._wait_for, progress))
        if head and self._model.groups.tp.rank() == 0:  # its peers have the same sums
            self._head_sums[microbatch] = head.sums
        if batch.loss_scales is None:
            return state, None
        self._model.collect(aux)
        terms = [head.objective * batch.loss_scales[0]] if head else []
        for name, term in aux.losses:
            self._added[name].append(term.detach())
            terms += [term] if term.requires_grad else []
        return state, sum(terms[1:], terms[0]) if terms else None

    @property
    def nats(self) -> Tensor:
        """This rank's share of the next-token loss of each of its sequences."""
        return self._head_sums[:, 0, 0].flatten()

    def head_terms(self) -> dict[str, Tensor]:
        """Returns this rank's shares of the head's terms. `mtp_loss` alone is without its weight."""
        config = self._model.config
        losses, squares = self._head_sums.sum((0, 3)) / self._scored
        terms = {"loss": losses[0]}
        if config.z_loss:
            terms["z_loss"] = squares[0] * config.z_loss
        if config.mtp_layers:
            terms["mtp_loss"] = losses[1:].mean()
        return terms

    def added_terms(self) -> dict[str, Tensor]:
        """Returns this rank's shares of the terms from `add_loss`."""
        return {name: torch.stack(shares).sum(dtype=torch.float64) for name, shares in self._added.items()}

    def _loss_scales(self) -> Tensor:
        config = self._model.config
        scales = self._scored.reciprocal()
        if config.mtp_layers:
            scales[1:] *= config.mtp_weight / config.mtp_layers
        return scales
