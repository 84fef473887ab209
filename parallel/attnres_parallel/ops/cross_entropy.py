"""The loss over logits that tensor parallelism splits by vocabulary. Shapes: T tokens, V this rank's words, H hidden.

The logits are the largest tensor of a step. They are read once and then overwritten with their gradient, and no
float32 copy of them is kept. Tokens with a negative label are not scored.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.ops.linear import Linear
from attnres_parallel.runtime.collectives import all_gather_sequence, all_reduce, reduce_scatter_sequence
from attnres_parallel.runtime.fusion import fusable


class Scored(NamedTuple):
    """The result of scoring tokens, in float32."""

    objective: Tensor  # the sum to minimise
    by_token: Tensor  # [2, T], without gradient: the loss, and the squared log of the softmax's denominator


def cross_entropy_sum(logits: Tensor, labels: Tensor, group: ProcessGroup, factors: Tensor | None = None) -> Scored:
    """Takes logits [T, V] and labels [T].

    `factors` weigh `by_token` in the objective, which by default is the sum of the losses.
    """
    return Scored(*_CrossEntropy.apply(logits, labels, group, factors))


def chunked_cross_entropy_sum(
    hidden_states: Tensor,
    weight: Tensor,
    labels: Tensor,
    scale: Tensor | None,
    linear: Linear,
    group: ProcessGroup,
    chunk: int,
    factors: Tensor | None = None,
) -> Scored:
    """The head's product and the loss together, holding the logits of only `chunk` tokens at a time.

    Each chunk's gradients are taken before its logits are dropped, so they need the objective's own gradient ahead of
    the backward pass. That is `scale`, or None if no backward pass follows.
    """
    return Scored(*_ChunkedCrossEntropy.apply(hidden_states, weight, labels, scale, linear, group, chunk, factors))


class _Softmax(NamedTuple):
    """What the loss and its gradient need of each token's logits, over the whole vocabulary. Each is [T]."""

    largest: Tensor
    total: Tensor  # of the exponentials, less the largest logit
    chosen: Tensor  # the label's logit

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, group: ProcessGroup) -> "_Softmax":
        largest, total, chosen = _row_statistics(logits, labels, _first_word(logits, group))
        if group.size() == 1:
            return cls(largest, total, chosen)
        overall = all_reduce(largest.clone(), group, dist.ReduceOp.MAX)
        return cls(overall, *all_reduce(torch.stack([total * (largest - overall).exp(), chosen]), group))


class _CrossEntropy(torch.autograd.Function):
    """The vocabulary-parallel loss of logits that are held whole."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, group: ProcessGroup, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        softmax = _Softmax.of(logits, labels, group)
        ctx.save_for_backward(logits, labels, softmax.largest, softmax.total, factors)
        ctx.first_word = _first_word(logits, group)
        return _result(ctx, softmax, labels, factors)

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: None) -> tuple[Tensor, None, None, None]:
        logits, labels, largest, total, factors = ctx.saved_tensors
        _overwrite_with_gradient(logits, labels, ctx.first_word, largest, total, scale, factors)
        return logits.detach(), None, None, None


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The head's GEMM and the loss, a chunk of tokens at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: Tensor | None,
        linear: Linear,
        group: ProcessGroup,
        chunk: int,
        factors: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        gemm = linear.gemm(weight)
        all_states = all_gather_sequence(hidden_states, group)
        softmaxes: list[_Softmax] = []
        input_gradients: list[Tensor] = []

        def score(weight_gradient: Tensor | None) -> None:
            for first in range(0, len(labels), chunk):
                own_states = all_states[first : first + chunk]
                own_labels = labels[first : first + chunk]
                logits = gemm.forward(own_states, weight, None)
                softmaxes.append(_Softmax.of(logits, own_labels, group))
                if weight_gradient is not None and scale is not None:
                    largest, total, _ = softmaxes[-1]
                    own_factors = None if factors is None else factors[:, first : first + chunk].contiguous()
                    _overwrite_with_gradient(
                        logits, own_labels, _first_word(logits, group), largest, total, scale, own_factors
                    )
                    input_gradients.append(gemm.input_gradient(logits, weight, None))
                    gemm.accumulate(weight_gradient, logits, own_states, None)
                del logits  # or two chunks' would be held at once

        if scale is None:
            score(None)
        else:
            weight_gradient = linear.queue.run_now(weight, score)
            ctx.save_for_backward(reduce_scatter_sequence(torch.cat(input_gradients), group), weight_gradient, scale)
        return _result(ctx, _Softmax(*map(torch.cat, zip(*softmaxes, strict=True))), labels, factors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        input_gradient, weight_gradient, scale = ctx.saved_tensors
        torch._assert_async(gradient == scale, "the loss's gradient is not the scale that its chunks were given")
        return input_gradient, weight_gradient, None, None, None, None, None, None


def _first_word(logits: Tensor, group: ProcessGroup) -> int:
    return group.rank() * logits.shape[1]


@fusable()
def _row_statistics(logits: Tensor, labels: Tensor, first_word: int) -> tuple[Tensor, Tensor, Tensor]:
    """The largest logit, the sum of exponentials below it, and the label's logit if this rank has it."""
    wide = logits.float()
    columns = labels - first_word
    largest = wide.amax(1, keepdim=True)
    total = (wide - largest).exp_().sum(1, keepdim=True)
    nearest = columns.clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, nearest.unsqueeze(1)).squeeze(1).float().where(nearest == columns, 0.0)
    return largest.squeeze(1), total.squeeze(1), chosen


def _result(ctx: Any, softmax: _Softmax, labels: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    objective, by_token = _losses(*softmax, labels, factors)
    ctx.mark_non_differentiable(by_token)
    ctx.set_materialize_grads(False)
    return objective, by_token


@fusable()
def _losses(
    largest: Tensor, total: Tensor, chosen: Tensor, labels: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    log_total = total.log()
    by_token = torch.stack([log_total + (largest - chosen), (log_total + largest).square()]).where(labels >= 0, 0.0)
    return (by_token[0] if factors is None else by_token * factors).sum(), by_token


@fusable()
def _overwrite_with_gradient(
    logits: Tensor,
    labels: Tensor,
    first_word: int,
    largest: Tensor,
    total: Tensor,
    scale: Tensor,
    factors: Tensor | None,
) -> None:
    # In place throughout, so that the uncompiled form needs little more memory.
    softmax = logits.float().sub_(largest.unsqueeze(1)).exp_().div_(total.unsqueeze(1))
    is_label = torch.arange(logits.shape[1], device=logits.device) == (labels - first_word).unsqueeze(1)
    scales = (scale * (labels >= 0)).unsqueeze(1)
    if factors is None:
        logits.copy_(softmax.sub_(is_label.to(torch.int8)).mul_(scales))
        return
    of_loss, of_square = factors.unsqueeze(2)
    softmax.mul_(of_loss + 2 * of_square * (total.log() + largest).unsqueeze(1))
    logits.copy_(softmax.addcmul_(is_label, -of_loss).mul_(scales))
