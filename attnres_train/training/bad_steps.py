"""Which steps are not applied. Every rank sees the same loss and norm, and so decides alike."""

import logging
import math
import statistics

from attnres_parallel.runtime.errors import ON_ALL_RANKS, RunError
from attnres_train.checkpoint.progress import Progress
from attnres_train.schema.sections import TrainConfig

log = logging.getLogger(__name__)

HISTORY, LEAST_HISTORY = 128, 20  # steps
LEAST_RISE = 0.1  # a large batch's loss is so steady that six deviations can be a harmless bump


def accept_step(loss: float, grad_norm: float, progress: Progress, train: TrainConfig) -> bool:
    """Judges the step after `progress.step`, and notes the outcome in `progress`."""
    step = progress.step + 1
    fault = _fault(loss, grad_norm, progress.recent_losses, train.spike_sigmas)
    if fault is None:
        progress.skipped_in_a_row = 0
        progress.recent_losses = [*progress.recent_losses, loss][-HISTORY:]
        return True
    if progress.skipped_in_a_row >= train.max_skipped_steps:
        # From the last update that was applied, since that may be what did the harm.
        window = [max(1, step - progress.skipped_in_a_row - 1), step + 10]
        windows = str([*progress.data.skipped, window]).replace(" ", "")
        raise RunError(
            f"At step {step} {fault}, after train.max_skipped_steps={train.max_skipped_steps} skipped steps in a row. "
            f"Resuming would replay them. Go back and leave out their data with 'data.skip_steps={windows}', "
            "perhaps at a lower optim.lr. To train through spikes instead, set train.spike_sigmas=null."
        )
    progress.skipped_in_a_row += 1
    log.warning(f"Step {step} is skipped: {fault}.", extra=ON_ALL_RANKS)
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
