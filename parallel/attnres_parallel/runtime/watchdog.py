"""Ends a job in which a rank has died, crashed or stopped moving, and names that rank.

Whoever notices first calls a roll through the rendezvous store, which works when collectives no longer do.
Each rank answers from a thread with what its main thread is doing. A rank that does not answer is dead or frozen.
"""

import json
import linecache
import os
import re
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError
from attnres_parallel.runtime.waits import is_in_a_wait

POLL_SECONDS, ROLL_CALL_SECONDS = 1.0, 5.0
_WAITS = re.compile(r"\.(wait|item|tolist|cpu|synchronize|acquire|run_backward)\(")


class Answer(NamedTuple):
    """One rank's reply to the roll call."""

    rank: int
    doing: str
    is_waiting: bool  # for another rank, or for a device that may be
    has_crashed: bool = False


class Watchdog:
    """Watches one rank's progress from a thread, and answers roll calls."""

    def __init__(self, control: Control, seconds: float, advice: str = "The same command again resumes.") -> None:
        self._advice = advice
        self._has_moved = False
        self.on_failure: Callable[[str], None] = lambda reason: None  # called on one surviving rank
        self._control = control
        self._main = threading.get_ident()
        # A connection of its own, since the main thread may block on the shared one. A restart gets fresh keys.
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = PrefixStore(control.from_rank(0, uuid.uuid4().hex), shared.clone())
        self._alarm = threading.Event()
        self._stop_listening = threading.Event()
        self._closed = threading.Event()
        self._ending = threading.Lock()
        self.expect_progress_within(seconds)

    def expect_progress_within(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def report_progress(self) -> None:
        """For work that ranks share unevenly: all get their time anew, since they may be waiting for this one."""
        self._has_moved = True

    @contextmanager
    def guarding(self) -> Iterator[None]:
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        threading.Thread(target=self._guard, daemon=True).start()
        try:
            yield
        except (InputError, RunError):  # all ranks raise these together
            self._leave(listener)
            raise
        except BaseException as error:
            self._crash(error)
            raise
        else:
            self._leave(listener)
        finally:
            self._stop_listening.set()
            self._closed.set()

    def _leave(self, listener: threading.Thread) -> None:
        """The store may live in a rank, so none leaves while another still listens."""
        self._stop_listening.set()
        listener.join()
        with suppress(RuntimeError):  # the work is done, and a rank that has died since does not undo it
            self._control.largest(0)

    def _crash(self, error: BaseException) -> None:
        summary = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
        answer = Answer(self._control.rank, summary, is_waiting=False, has_crashed=True)
        if self._control.group.size() == 1:
            self.on_failure(_verdict([answer], 1))
            return
        self._end_job(answer, error)

    def _listen(self) -> None:
        seen = 0
        with suppress(RuntimeError):  # without the store, the deadline still holds
            while not self._stop_listening.wait(POLL_SECONDS):
                has_moved, self._has_moved = self._has_moved, False
                if (reports := self._store.add("progress", int(has_moved))) != seen:
                    seen = reports
                    self.expect_progress_within(self._seconds)
                if self._store.check(["answers"]):
                    self._alarm.set()
                    return

    def _guard(self) -> None:
        awake = time.monotonic()
        while not self._closed.wait(POLL_SECONDS / 4):
            if (asleep := time.monotonic() - awake) > 2 * POLL_SECONDS:  # suspended, as by Ctrl-Z or Slurm
                self._deadline += asleep
            awake += asleep
            if self._alarm.is_set() or time.monotonic() > self._deadline:
                self._end_job(self._look_at_main_thread())

    def _look_at_main_thread(self) -> Answer:
        frame = sys._current_frames()[self._main]
        file, line = frame.f_code.co_filename, frame.f_lineno
        is_in_torch = "/torch/distributed/" in file or bool(_WAITS.search(linecache.getline(file, line)))
        is_waiting = is_in_a_wait() or is_in_torch
        return Answer(self._control.rank, f"{frame.f_code.co_name} ({Path(file).name}:{line})", is_waiting)

    def _end_job(self, local_answer: Answer, error: BaseException | None = None) -> NoReturn:
        self._ending.acquire()  # the main thread and the guard may both get here
        answers: list[Answer] = []
        roll_call = threading.Thread(target=self._call_roll, args=(local_answer, answers), daemon=True)
        roll_call.start()
        roll_call.join(ROLL_CALL_SECONDS + 2 * POLL_SECONDS)
        world = self._control.group.size()
        reason = _verdict(answers, world) if answers else "rank 0 or its node is gone: its store does not answer"
        if error and len(answers) == world:
            traceback.print_exception(error)
        elif error:  # most likely it only says that a peer is gone
            print(f"attnres: rank {local_answer.rank} stopped with {local_answer.doing}", file=sys.stderr)
        try:
            if local_answer.rank == min(answer.rank for answer in [local_answer, *answers]):
                self.on_failure(reason)
            sys.stdout.flush()
            print(f"attnres: error: {reason}. {self._advice}", file=sys.stderr, flush=True)
            time.sleep(POLL_SECONDS)  # the others may still be reading the answers from this rank's store
        finally:
            os._exit(1)  # an orderly exit would wait for the very rank that is gone

    def _call_roll(self, local_answer: Answer, answers: list[Answer]) -> None:
        end = time.monotonic() + ROLL_CALL_SECONDS
        with suppress(RuntimeError):
            self._store.append("answers", json.dumps(local_answer) + "\n")
            while len(answers) < self._control.group.size() and time.monotonic() < end:
                answers[:] = [Answer(*json.loads(line)) for line in self._store.get("answers").splitlines()]
                time.sleep(POLL_SECONDS / 4)


def _verdict(answers: list[Answer], world: int) -> str:
    def named(ranks: list[int]) -> str:
        first, *others = ranks
        more = f" (and {len(others)} more: {', '.join(map(str, others[:16]))})" if others else ""
        return f"rank {first}{more}"

    # A rank that dies makes its peers' collectives raise, so silence comes first.
    if silent := sorted(set(range(world)) - {answer.rank for answer in answers}):
        return f"{named(silent)} has died or is frozen"
    if crashed := [answer for answer in answers if answer.has_crashed]:
        return f"rank {crashed[0].rank} failed with {crashed[0].doing}"
    # A hung device looks like waiting, and a full launch queue like work. The culprit is where the fewest are.
    places = Counter(answer.doing for answer in answers)
    odd = min(answers, key=lambda answer: (answer.is_waiting, places[answer.doing], answer.rank))
    if odd.is_waiting:
        return f"rank {odd.rank} may be stuck: all ranks are waiting, and it waits in {odd.doing}"
    return f"{named(sorted(answer.rank for answer in answers if answer.doing == odd.doing))} is stuck in {odd.doing}"
