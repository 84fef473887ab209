"""Signals, kills, hangs and rival jobs. After each, the same command again continues the same run."""

import io
import os
import signal
import time
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from attnres_train.checkpoint import folder as folder_module
from attnres_train.commands.main import main
from attnres_train.monitor import lock
from faults import at_step, signal_self
from ranks import exit_codes, run_command, run_ranks, started_command, wait_until
from small import last_chunks, metrics_of, status_of
from turns import slow

LAYOUT = "parallel.pp=2 parallel.vpp=2 model.layers=2 eval.every=0 diagnostics.every=0"


def slow_saves(action=None):
    write_shards = folder_module.write_shards

    def late(*args):
        time.sleep(0.3)
        chunks = write_shards(*args)
        if action and os.environ["RANK"] == "1":
            action()
        return chunks

    folder_module.write_shards = late


def signal_one_rank_twice(number):
    at_step(2, 1, partial(signal_self, number))
    slow_saves(partial(signal_self, signal.SIGTERM))


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.fixture
def assert_resumes(train, tmp_path, unbroken):
    def resume(overrides, after):
        if not unbroken:
            train(2, LAYOUT, "unbroken")
            unbroken["chunks"] = last_chunks(tmp_path / "unbroken")
        assert f"after step {after}" in train(2, f"{LAYOUT} {overrides}").stdout
        assert last_chunks(tmp_path / "run") == unbroken["chunks"]

    return resume


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_one_rank_stops_all_at_one_step(train, tmp_path, assert_resumes, number):
    train(2, LAYOUT, before=partial(signal_one_rank_twice, number))
    assert status_of(tmp_path / "run") == {"state": "stopped", "step": 3, "reason": number.name}
    assert metrics_of(tmp_path / "run")[-1]["step"] == 3
    assert_resumes("", after=3)


def test_the_stop_file_works_once(train, tmp_path, assert_resumes):
    train(2, LAYOUT, before=partial(at_step, 1, 0, (tmp_path / "run" / "STOP").touch))
    assert status_of(tmp_path / "run") == {"state": "stopped", "step": 2, "reason": "stop file"}
    assert_resumes("", after=2)


def test_the_time_limit_stops_a_run_and_its_sweep(train, tmp_path):
    train(2, f"{LAYOUT} --multirun run.seed=0,1 run.time_limit_minutes=1e-6")
    (run,) = (tmp_path / "run").iterdir()
    assert status_of(run) == {"state": "stopped", "step": 1, "reason": "time limit"}


def hang():
    time.sleep(600)


def suspend_then_work():
    signal_self(signal.SIGSTOP)
    time.sleep(0.5)  # time enough for the watchdog to look


def crash():
    raise MemoryError("out of memory")


@pytest.mark.parametrize(
    ("rank", "action", "named"),
    [
        (1, partial(signal_self, signal.SIGKILL), "rank 1 has died or is frozen"),
        (1, hang, "rank 1 is stuck in hang (test_interruptions.py"),
        (1, crash, "rank 1 failed with MemoryError: out of memory"),
        (0, partial(signal_self, signal.SIGKILL), "rank 0 or its node is gone"),
        *slow(
            (1, partial(signal_self, signal.SIGSTOP), "rank 1 has died or is frozen"),
            (0, hang, "rank 0 is stuck in hang"),
            (0, partial(signal_self, signal.SIGSTOP), "rank 0 or its node is gone"),
        ),
    ],
    ids=["killed", "stuck", "crashed", "store killed", "frozen", "first stuck", "store frozen"],
)
def test_a_failed_rank_ends_the_job_and_is_named(train_words, tmp_path, assert_resumes, rank, action, named):
    overrides = "checkpoint.every=2 checkpoint.background=false"
    words = train_words(f"{LAYOUT} {overrides} run.timeout_seconds=4")
    with started_command(2, words, tmp_path, partial(at_step, 3, rank, action)) as processes:
        assert exit_codes([processes[1 - rank]]) == [1]
    survivor = (tmp_path / f"{1 - rank}.log").read_text()
    assert named in survivor
    assert "Traceback" not in survivor
    assert status_of(tmp_path / "run")["state"] == "failed"
    assert status_of(tmp_path / "run")["reason"].startswith(named)
    assert_resumes(overrides, after=2)


def test_the_first_step_may_take_longer(train):
    train(2, f"{LAYOUT} run.timeout_seconds=3 train.steps=2", before=partial(at_step, 1, 1, partial(time.sleep, 4)))


def test_a_suspended_job_is_not_taken_for_a_stuck_one(train_words, tmp_path):
    def suspended():
        return "(stopped)" in Path(f"/proc/{process.pid}/status").read_text()

    words = train_words("run.timeout_seconds=3 train.steps=2")
    with started_command(1, words, tmp_path, partial(at_step, 2, 0, suspend_then_work)) as (process,):
        wait_until(suspended)
        time.sleep(3.5)
        os.kill(process.pid, signal.SIGCONT)
        assert exit_codes([process]) == [0]


def test_a_kill_during_the_only_save_leaves_the_last_checkpoint(train, train_words, tmp_path, assert_resumes):
    overrides = "checkpoint.every=2 checkpoint.keep=1"
    train(2, f"{LAYOUT} {overrides} train.stop_at=2")
    killed = partial(slow_saves, partial(signal_self, signal.SIGKILL))
    with started_command(2, train_words(f"{LAYOUT} {overrides}"), tmp_path, killed) as processes:
        assert exit_codes(processes) == [1, -signal.SIGKILL]
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == [
        "step_00000002",
        "step_00000004.partial",
    ]
    assert_resumes(overrides, after=2)


def be_impatient(folder=None):
    lock.PATIENCE_SECONDS = 0.2
    if folder:
        os.chdir(folder / os.environ["RANK"])


def test_a_second_job_is_kept_out_until_the_first_is_dead(train, train_words, tmp_path):
    words = train_words("checkpoint.every=1 checkpoint.background=false")
    with started_command(1, words, tmp_path, partial(at_step, 2, 0, hang)) as (first,):
        wait_until((tmp_path / "run" / "checkpoints" / "step_00000001").exists)
        assert f"in use by process {first.pid}" in train(2, code=2, before=be_impatient).stderr
        assert status_of(tmp_path / "run")["state"] == "running"
    assert "after step 1" in train(2, before=be_impatient).stdout


def test_all_ranks_must_see_the_same_run_folder(train, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    failure = train(2, "run.dir=local", code=2, before=partial(be_impatient, tmp_path))
    assert "Rank 1" in failure.stderr
    assert "run.dir=local" in failure.stderr


def wait_alone(words):
    """The store is up, as under torchrun, but rank 1 never comes."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    with redirect_stderr(io.StringIO()) as stderr:
        return main(words), stderr.getvalue()


def test_a_rank_that_never_joins_is_named(train_words):
    ((code, stderr),) = run_ranks(1, wait_alone, train_words("run.slow_timeout_seconds=1"))
    assert code == 1
    assert "rank 1 has not joined" in stderr


def start_late():
    time.sleep(2 * (os.environ["RANK"] == "0"))


def test_ranks_that_start_apart_share_one_folder_and_one_writer(train_words, tmp_path):
    first, second = run_command(2, *train_words(), before=start_late)
    assert (first.code, second.code, second.stdout) == (0, 0, "")
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
