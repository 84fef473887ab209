"""Which steps are not applied. Every rank sees the same loss and norm, and so decides alike."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from attnres_parallel.runtime.errors import ON_ALL_RANKS, RunError
from attnres_train.checkpoint.progress import Progress
from attnres_train.schema.sections import TrainConfig

log = logging.getLogger(__name__)

HISTORY, LEAST_HISTORY = 128, 20  # steps
LEAST_RISE = 0.1  # a large batch's loss is so steady that six deviations can be a harmless bump
# In nats: how far one source's loss may lie from another's, and how much that of a source's single sample varies.
SPREAD_OF_SOURCES, SPREAD_OF_SAMPLES = 4.0, 1.0

Mixture = Mapping[str, float]  # each source's share of a step's samples


class TooManyBadStepsError(RunError):
    """The weights may be at fault, so they are not saved."""


def accept_step(loss: float, grad_norm: float, progress: Progress, train: TrainConfig, mixture: Mixture) -> bool:
    """Judges the step after `progress.step`, and notes the outcome in `progress`."""
    step = progress.step + 1
    fault = _fault(loss, grad_norm, mixture, progress, train.spike_sigmas)
    if fault is None:
        progress.skipped_in_a_row = 0
        progress.recent_losses = [*progress.recent_losses, loss][-HISTORY:]
        progress.recent_mixtures = [*progress.recent_mixtures, dict(mixture)][-len(progress.recent_losses) :]
        return True
    if progress.skipped_in_a_row >= train.max_skipped_steps:
        # From the last update that was applied, since that may be what did the harm.
        window = [max(1, step - progress.skipped_in_a_row - 1), step + 10]
        windows = str([*progress.data.skipped, window]).replace(" ", "")
        raise TooManyBadStepsError(
            f"At step {step} {fault}, after train.max_skipped_steps={train.max_skipped_steps} skipped steps in a row. "
            f"Resuming would replay them. Go back and leave out their data with 'data.skip_steps={windows}', "
            "perhaps at a lower optim.lr. To train through spikes instead, set train.spike_sigmas=null."
        )
    progress.skipped_in_a_row += 1
    log.warning(f"Step {step} is skipped: {fault}.", extra=ON_ALL_RANKS)
    return False


def _fault(loss: float, grad_norm: float, mixture: Mixture, progress: Progress, sigmas: float | None) -> str | None:
    recent = progress.recent_losses
    if not (math.isfinite(grad_norm) and math.isfinite(loss)):
        return f"the gradient norm is {grad_norm} and the loss {loss}"
    if sigmas is None or len(recent) < LEAST_HISTORY:
        return None
    mean = statistics.fmean(recent)
    deviation = math.sqrt(statistics.fmean((value - mean) ** 2 for value in recent))
    if not _is_spike(loss, mean, deviation, sigmas):
        return None
    mixtures = progress.recent_mixtures[-len(recent) :]  # format version 1 stored none
    if len({*mixture, *progress.data.shares}) > 1:
        losses = recent[len(recent) - len(mixtures) :]
        if not _is_spike(loss, *_expected_loss(mixture, mixtures, losses, mean, deviation), sigmas):
            return None
    return f"the loss spikes to {loss:.3f} from a recent mean of {mean:.3f}"


def _is_spike(loss: float, mean: float, deviation: float, sigmas: float) -> bool:
    return loss > mean + max(sigmas * deviation, LEAST_RISE * mean)


def _expected_loss(
    mixture: Mixture, mixtures: Sequence[Mixture], losses: Sequence[float], mean: float, deviation: float
) -> tuple[float, float]:
    """The mean and the deviation of the loss of a step with this mixture, since a source may just be harder.

    A step's loss is the weighted mean of its sources' losses. Bayesian linear regression finds those from the recent
    steps, so no rank needs another's rows. A source that those steps lack may have nearly any loss.
    """
    names = sorted({name for shares_of_step in (mixture, *mixtures) for name in shares_of_step})
    shares = np.array([[shares_of_step.get(name, 0.0) for name in names] for shares_of_step in (*mixtures, mixture)])
    past, now = shares[:-1], shares[-1]
    rises = np.array(losses) - mean
    noise = max(deviation, 1e-3) ** 2
    precision = past.T @ past / noise + np.eye(len(names)) / SPREAD_OF_SOURCES**2
    by_source = np.linalg.solve(precision, past.T @ rises / noise)
    absence = 1 - np.count_nonzero(past, axis=0) / max(1, len(past))
    variance = noise + now @ np.linalg.solve(precision, now) + absence @ (SPREAD_OF_SAMPLES * now) ** 2
    return mean + float(now @ by_source), math.sqrt(variance)
