"""A residual scheme that goes wrong at chosen sizes of a microbatch, for `attnres tune` to find."""

import ctypes
import os
import signal
import time

import torch

from attnres_train.residual.schemes.prenorm import PreNorm
from attnres_train.tuning import trial

trial._MOST_TIMED = 3


class Faulty(PreNorm):
    def __init__(self, *given, faults, password=None):
        super().__init__(*given)
        self.faults = {tokens: name for name, tokens in faults.items()}
        self.password = password
        self.passes = 0

    def start(self, embedding):
        fault = self.faults.get(len(embedding)) if embedding.requires_grad else None
        self.passes += 1
        if fault == "wrong":
            embedding = embedding * 1.05
        elif os.environ.get("RANK", "0") == str(int(os.environ.get("WORLD_SIZE", "1")) - 1):
            match fault:
                case "memory":
                    torch.empty(2**50)
                case "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "segfault":
                    ctypes.string_at(0)
                case "error":
                    raise ValueError(f"a planted error, with {self.password}")
                case "hang" if self.passes > 8:
                    time.sleep(600)
        return super().start(embedding)
