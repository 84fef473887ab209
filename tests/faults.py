"""Plants faults in a rank's training loop."""

import os

from attnres_parallel.runtime import watchdog
from attnres_train.training import trainer


def at_step(step, rank, action):
    """Plants `action` in one rank, between that step's gradients and its update."""
    watchdog.ROLL_CALL_SECONDS, accept = 2.5, trainer.accept_step

    def planted(loss, grad_norm, progress, *others):
        if progress.step + 1 == step and os.environ["RANK"] == str(rank):
            action()
        return accept(loss, grad_norm, progress, *others)

    trainer.accept_step = planted


def signal_self(number):
    os.kill(os.getpid(), number)
