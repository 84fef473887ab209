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
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from attnres_train.commands.main import main

# With a GPU those imports start CUDA, which no fork survives.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload(["precompose", "preload"])
# Python 3.11 does not hand `sys.path` to the server.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
_FIRST_ENVIRONMENT = dict(os.environ)


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str


def run_ranks(world, function, *args, timeout=120):
    """Each rank's result. The first rank to raise fails the test, and the others are ended."""
    pipes = [_context.Pipe(duplex=False) for _ in range(world)]
    with started_ranks(world, _reply, [writer for _, writer in pipes], function, args) as processes:
        pending = {reader: rank for rank, (reader, _) in enumerate(pipes)}
        results, deadline = [None] * world, time.monotonic() + timeout
        while pending:
            ready = wait(
                [*pending, *(processes[rank].sentinel for rank in pending.values())], deadline - time.monotonic()
            )
            assert ready, f"ranks {list(pending.values())} hang"
            for reader, rank in list(pending.items()):
                if has_ended(processes[rank]) | reader.poll():
                    assert reader.poll(), f"rank {rank} ended with {processes[rank].exitcode}"
                    results[pending.pop(reader)], failure = pickle.loads(reader.recv_bytes())
                    assert failure is None, f"rank {rank} failed:\n{failure}"
        for process in processes:
            process.join(10)
    return results


@contextlib.contextmanager
def reserved_ports(count):
    """A server may listen on these, but the kernel gives them to no other test's sockets meanwhile."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


def has_ended(process):
    return process.exitcode is not None


@contextlib.contextmanager
def started_ranks(world, function, *args):
    if _context.get_start_method() == "forkserver":
        # The server outlives this test, so it must not keep a variable that the test has changed.
        with mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
            forkserver.ensure_running()
    processes = []
    with reserved_ports(1) as (port,):
        try:
            for rank in range(world):
                process = _context.Process(target=_rank_main, args=(rank, world, port, function, args))
                process.start()
                processes.append(process)
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()


@contextlib.contextmanager
def started_command(world, words, logs, before=None):
    """For commands whose ranks are signalled or killed. Rank r's output goes to `logs`/r.log."""
    with started_ranks(world, _exit_with_command, [str(word) for word in words], before, logs) as processes:
        yield processes


def exit_codes(processes, timeout=60):
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def run_command(world, *words, before=None, timeout=120):
    """`attnres WORDS` on each rank. `before()` may first plant a fault in the rank's process."""
    return run_ranks(world, outcome_of, words, before, timeout=timeout)


def outcome_of(words, before=None):
    """Inside a rank."""
    if before:
        before()
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        code = main([str(word) for word in words])
    return Outcome(code, stdout.getvalue(), stderr.getvalue())


def torchrun(world, *words, timeout=240):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={world}", "-m", "attnres_train", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # torchrun passes this on to its ranks, which it could not do if killed
    return Outcome(process.returncode, stdout, stderr)


def _rank_main(rank, world, port, function, args):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": port}
    os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR="127.0.0.1")
    function(*args)


def _reply(pipes, function, args):
    pipe = pipes[int(os.environ["RANK"])]
    try:
        reply = function(*args), None
    except BaseException:
        reply = None, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(reply))


def _exit_with_command(words, before, logs):
    with (logs / f"{os.environ['RANK']}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if before:
        before()
    sys.exit(main(words))
