"""Tokenizing on several processes, in order and in bounded memory.

Each worker has a pipe of its own, so either side sees the other's death as the end of the pipe.
The standard library's pools share one, and wait for ever on a worker that was killed while writing to it.
"""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.data.tokenizer import TokenBatch, Tokenizer
from attnres_train.prepare.documents import Document

BATCH_BYTES = 2**18
# How far the other workers may run ahead of a slow batch, whose successors wait in memory.
_BATCHES_AHEAD_PER_WORKER = 8

Encoded = tuple[list[Document], TokenBatch]


class _TextBatch(NamedTuple):
    """The documents that a worker gets at once."""

    number: int
    documents: list[Document]

    @property
    def places(self) -> str:
        return " to ".join(dict.fromkeys([self.documents[0].place, self.documents[-1].place]))


def encode_in_order(
    documents: Iterable[Document], tokenizer: Tokenizer, workers: int
) -> Generator[Encoded, None, None]:
    batches = _batched(documents)
    first_batches = list(islice(batches, workers))
    finished: dict[int, Encoded] = {}
    next_number = 0

    def collect() -> Iterator[Encoded]:
        nonlocal next_number
        finished.update(pool.receive())
        while next_number in finished:
            yield finished.pop(next_number)
            next_number += 1

    with closing(_Pool()) as pool:
        pool.start(len(first_batches), tokenizer)
        for batch in chain(first_batches, batches):
            while not pool.idle or batch.number - next_number >= _BATCHES_AHEAD_PER_WORKER * workers:
                yield from collect()
            pool.send(batch)
        while pool.busy:
            yield from collect()


def _batched(documents: Iterable[Document]) -> Iterator[_TextBatch]:
    remaining = iter(documents)
    for number, first in enumerate(remaining):
        batch = [first]
        size = len(first.utf8)
        while size < BATCH_BYTES and (document := next(remaining, None)):
            batch.append(document)
            size += len(document.utf8)
        yield _TextBatch(number, batch)


class _Pool:
    """A worker holds one batch at a time, so the two ends of a pipe never both block on writing."""

    def __init__(self) -> None:
        self._processes: dict[Connection, BaseProcess] = {}
        self.idle: list[Connection] = []
        self.busy: dict[Connection, _TextBatch] = {}

    def start(self, workers: int, tokenizer: Tokenizer) -> None:
        # Not forked: the libraries loaded by now have threads.
        context = multiprocessing.get_context("spawn")
        try:
            with _interrupts_blocked():
                for _ in range(workers):
                    ours, theirs = context.Pipe()
                    with theirs:
                        process = context.Process(target=_work, args=(theirs,), daemon=True)
                        process.start()
                        self._processes[ours] = process
        except OSError as error:
            raise RunError(f"cannot start {workers} workers: {error.strerror}. Lower --workers.") from error
        # As an argument of the process, a large tokenizer would make the workers start one after another.
        pickled = pickle.dumps(tokenizer)
        for pipe in self._processes:
            with self._watching(pipe):
                pipe.send_bytes(pickled)
            self.idle.append(pipe)

    def send(self, batch: _TextBatch) -> None:
        pipe = self.idle.pop()
        self.busy[pipe] = batch
        with self._watching(pipe):
            pipe.send(
                ([document.utf8 for document in batch.documents], [document.answers for document in batch.documents])
            )

    def receive(self) -> dict[int, Encoded]:
        """Waits for at least one batch, and returns those that are done by their numbers."""
        ready = wait(self.busy)
        done = {}
        for pipe in [pipe for pipe in self.busy if pipe in ready]:
            with self._watching(pipe):
                result = pipe.recv()
            batch = self.busy.pop(pipe)
            if isinstance(result, str):
                raise InputError(f"the tokenizer failed on {batch.places}: {result}. Try another --tokenizer.")
            done[batch.number] = batch.documents, result
            self.idle.append(pipe)
        return done

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for pipe, process in self._processes.items():
            process.join()
            pipe.close()

    @contextmanager
    def _watching(self, pipe: Connection) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            process = self._processes[pipe]
            process.join(timeout=5)
            task = f" on {self.busy[pipe].places}" if pipe in self.busy else ""
            raise RunError(
                f"a worker died with exit code {process.exitcode}{task}. "
                "If memory ran out, lower --workers or split the largest documents."
            ) from error


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Processes started here never see Ctrl-C, which leaves the parent to stop them without tracebacks."""
    resource_tracker.ensure_running()  # or the first process would start it, and that unblocks the signal
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _work(pipe: Connection) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # one core a worker
    with suppress(EOFError, OSError):  # the parent is gone
        tokenizer: Tokenizer = pipe.recv()
        while True:
            documents, answers = pipe.recv()
            result: TokenBatch | str
            try:
                result = tokenizer.encode(documents, answers)
            except MemoryError:
                raise SystemExit(1) from None
            except Exception as error:  # tokenizers raises a bare Exception for text that it has no id for
                result = str(error)
            pipe.send(result)
