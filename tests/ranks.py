"""Runs a function on real ranks, with the environment that torchrun gives them.

The ranks are forked from a server that has imported torch and megatron-core once, so a job starts in a
fraction of a second and shares no state with the one before.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

from attnres_train.cli import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["attnres_train.trainer", "attnres_train.job", "attnres_train.verify.compare", "attnres_train.cli", "pytest"]
)


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str


def run_ranks(world, function, *args, timeout=120):
    """Each rank's result. The first rank to raise fails the test, and the others are ended."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes, pending = [], {}
    for rank in range(world):
        reader, writer = _context.Pipe(duplex=False)
        processes.append(_context.Process(target=_rank_main, args=(rank, world, port, writer, function, args)))
        processes[-1].start()
        writer.close()
        pending[reader] = rank
    results, deadline = [None] * world, time.monotonic() + timeout
    try:
        while pending:
            ready = wait(list(pending), deadline - time.monotonic())
            assert ready, f"ranks {list(pending.values())} hang"
            for reader in ready:
                rank = pending.pop(reader)
                results[rank], failure = pickle.loads(reader.recv_bytes())
                assert failure is None, f"rank {rank} failed:\n{failure}"
    finally:
        for process in processes:
            process.join(0 if pending else 10)
            process.kill()
    return results


def run_command(world, *words, before=None, timeout=120):
    """`attnres WORDS` on each rank. `before()` may first plant a fault in the rank's process."""
    return run_ranks(world, _command, [str(word) for word in words], before, timeout=timeout)


def torchrun(world, *words, timeout=240):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={world}", "-m", "attnres_train", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # torchrun passes this on to its ranks, which it could not do if killed
    return Outcome(process.returncode, stdout, stderr)


def _rank_main(rank, world, port, pipe, function, args):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": port}
    os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR="127.0.0.1")
    try:
        reply = function(*args), None
    except BaseException:
        reply = None, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(reply))


def _command(words, before):
    if before:
        before()
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        code = main(words)
    return Outcome(code, stdout.getvalue(), stderr.getvalue())
