"""Which steps are not applied. Every rank sees the same loss and norm, and so decides alike."""

import logging
import math
import statistics

from attnres_parallel.errors import RunError
from attnres_train.config.schema import TrainConfig
from attnres_train.progress import Progress

log = logging.getLogger(__name__)

HISTORY, LEAST_HISTORY = 128, 20  # steps
LEAST_RISE = 0.1  # a large batch's loss is so steady that six deviations can be a harmless bump


def accept_step(loss: float, grad_norm: float, progress: Progress, train: TrainConfig) -> bool:
    """Judges the step after `progress.step`, and notes the outcome in `progress`."""
    step, fault = progress.step + 1, _fault(loss, grad_norm, progress.recent_losses, train.spike_sigmas)
    if fault is None:
        progress.skipped_in_a_row = 0
        progress.recent_losses = [*progress.recent_losses, loss][-HISTORY:]
        return True
    if progress.skipped_in_a_row >= train.max_skipped_steps:
        first = step - progress.skipped_in_a_row
        raise RunError(
            f"At step {step} {fault}, and train.max_skipped_steps={train.max_skipped_steps} such steps in a row were "
            "skipped before it. Resuming would replay them: lower optim.lr, or leave out their data with "
            f"'data.skip_steps=[[{first},{step + 10}]]'. An earlier first step there goes back further."
        )
    progress.skipped_in_a_row += 1
    log.warning(f"Step {step} is skipped: {fault}.")
    return False


def _fault(loss: float, grad_norm: float, recent: list[float], sigmas: float | None) -> str | None:
    if not (math.isfinite(grad_norm) and math.isfinite(loss)):
        return f"the gradient norm is {grad_norm} and the loss {loss}"
    if sigmas is None or len(recent) < LEAST_HISTORY:
        return None
    mean = statistics.fmean(recent)
    deviation = math.sqrt(statistics.fmean((value - mean) ** 2 for value in recent))
    if loss > mean + max(sigmas * deviation, LEAST_RISE * mean):
        return f"the loss spikes to {loss:.3f} from a recent mean of {mean:.3f}"
    return None
