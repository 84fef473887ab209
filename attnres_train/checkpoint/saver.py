"""Saves while training goes on. Training waits only for a copy of this rank's shards into host memory."""

import logging
import threading
import weakref
from collections.abc import Sequence
from copy import deepcopy

import torch

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.storage import Manifest

log = logging.getLogger(__name__)


class Saver:
    """Saves from a thread, so `checkpoints` needs a group of its own. All ranks call each method together."""

    def __init__(self, checkpoints: Checkpoints, shards: Sequence[Shard], control: Control) -> None:
        self._checkpoints = checkpoints
        self._live = shards
        self._control = control
        # Made now and kept, since allocating takes ten times as long as copying.
        self._copies = self._host_copies(shards)
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, manifest: Manifest, keep: int, is_last: bool = False) -> None:
        self.wait()
        for copy, live in zip(self._copies, self._live, strict=True):
            copy.values.copy_(live.values, non_blocking=True)
        if any(shard.values.is_cuda for shard in self._live):
            torch.cuda.synchronize()
        self._thread = threading.Thread(target=self._write, args=(deepcopy(manifest), keep, is_last), daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        """On this rank. Unlike the methods, it asks no other."""
        return self._error is not None

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is under way."""
        with self._control.error_guard():
            if self._error:
                error = self._error
                self._error = None
                raise error

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def _write(self, manifest: Manifest, keep: int, is_last: bool) -> None:
        try:
            # No step has yet shown this one's last update to be sound, so it does not count until the next save.
            self._checkpoints.prune(keep)
            log.info(f"Saved {self._checkpoints.save(manifest, self._copies)}")
            if is_last:
                self._checkpoints.prune(keep)
        except Exception as error:
            self._error = error

    def _host_copies(self, shards: Sequence[Shard]) -> list[Shard]:
        """In one buffer that is pinned in place. torch's pinned allocator rounds each tensor up to a power of two."""
        sizes = [shard.values.numel() for shard in shards]
        buffer = torch.zeros(sum(sizes))
        if any(shard.values.is_cuda for shard in shards):
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        parts = buffer.split(sizes) if sizes else ()
        return [shard._replace(values=part.view(shard.values.shape)) for shard, part in zip(shards, parts, strict=True)]
