"""launch/torchrun.sh. A start of torchrun is slow, so one real job takes every blow, and a stand-in the rest."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from small import metrics_of, status_of

LAUNCHER = Path(__file__).parents[2] / "launch" / "torchrun.sh"

SLOW_DISK = """
import os, time
fsync = os.fsync
os.fsync = lambda file: (time.sleep(0.5 * os.path.exists({switch!r})), fsync(file))[1]
"""


@pytest.fixture
def launch(tmp_path):
    """Starts the script in a process group of its own, with its output in `tmp_path / "log"`."""
    jobs = []

    def start(*words, **settings):
        defaults = {"PYTHON": sys.executable, "NPROC_PER_NODE": "2", "KERNEL_CACHE": str(tmp_path / "kernels")}
        environment = os.environ | defaults | settings
        with (tmp_path / "log").open("w") as log:
            jobs.append(
                subprocess.Popen([LAUNCHER, *words], env=environment, stdout=log, stderr=log, start_new_session=True)
            )
        return jobs[-1]

    yield start
    for job in jobs:
        if job.poll() is None:
            for group in (job.pid, *workers_of(job)):
                with suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
            job.wait(10)
    print((tmp_path / "log").read_text())


@pytest.fixture
def stand_in(tmp_path):
    """A Python whose check passes, and whose torchrun is a line of shell in the run folder."""

    def write(line):
        path = tmp_path / "python"
        path.write_text(f'#!/bin/bash\ncd "{tmp_path}"\nif [[ $4 == --check ]]; then pwd; else {line}; fi\n')
        path.chmod(0o755)
        return str(path)

    return write


def children_of(pid):
    return [int(word) for word in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


def workers_of(job):
    return [worker for child in children_of(job.pid) for worker in children_of(child)]


def wait_until(condition, job, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def writes_status(state, reason=None):
    return f"echo '{json.dumps({'state': state, 'step': 1, 'reason': reason})}' >new; mv new status.json"


def test_a_killed_worker_is_restarted_and_sigterm_waits_for_a_slow_save(launch, train_words, tmp_path):
    name, switch, log = "a run=1 实验", tmp_path / "slow", tmp_path / "log"
    checkpoints = tmp_path / name / "checkpoints"
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK.format(switch=str(switch)))
    words = train_words("parallel.pp=2 train.steps=100000 checkpoint.every=5 eval.every=0", name)[1:]
    # If torchrun's kill timer started at all, it would cut the save short.
    job = launch(*words, PYTHONPATH=str(tmp_path), TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0")

    wait_until(lambda: any(checkpoints.glob("step_*[0-9]")), job)
    os.kill(workers_of(job)[-1], signal.SIGKILL)
    wait_until(lambda: "Resuming" in log.read_text(), job)
    switch.touch()
    os.killpg(job.pid, signal.SIGTERM)  # reaches torchrun too, as Slurm's does

    assert job.wait(60) == 0
    status = status_of(tmp_path / name)
    assert (status["state"], status["reason"]) == ("stopped", "SIGTERM")
    assert log.read_text().count("Starting a new run") == 1
    # A restart takes one more attempt if another program has taken the port that torchrun chose.
    logged = {path.parts[-3:-1] for path in (tmp_path / name / "logs").glob("*/*/attempt_*/*/stderr.log")}
    assert logged == {(f"attempt_{n}", rank) for n in range(2 + log.read_text().count("EADDRINUSE")) for rank in "01"}
    newest = max(checkpoints.iterdir())
    assert newest.name == f"step_{status['step']:08}"
    assert json.loads((newest / "manifest.json").read_text())["progress"]["step"] == status["step"]
    # The killed start may have logged steps beyond the one that the second stopped at.
    assert {row["step"] for row in metrics_of(tmp_path / name)} >= set(range(1, status["step"] + 1))


@pytest.mark.parametrize(
    ("overrides", "settings", "culprit"),
    [
        ("train.stepz=3", {}, "train.stepz"),
        ("parallel.pp=2", {"NNODES": "3", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"}, "parallel.pp"),
        ("", {"NNODES": "2", "MASTER_ADDR": ""}, "MASTER_ADDR"),
        ("", {"NPROC_PER_NODE": "two"}, "NPROC_PER_NODE=two"),
        ("", {"PYTHON": "/no/python"}, "PYTHON=/no/python"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spawned(launch, train_words, tmp_path, overrides, settings, culprit):
    assert launch(*train_words(overrides)[1:], **settings).wait(30) == 2
    message = (tmp_path / "log").read_text()
    assert culprit in message and message.count("error") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("torchrun", "code"),
    [
        (writes_status("finished"), 0),
        (writes_status("stopped", "stop file"), 0),
        (writes_status("stopped", "SIGINT"), 0),
        (writes_status("stopped", "SIGUSR1"), 75),
        (writes_status("stopped", "time limit"), 75),
        (writes_status("failed", "rank 1 is gone") + "; mkdir checkpoints/step_2; exit 1", 75),
        (writes_status("running") + "; exit 1", 1),  # no progress, so a retry could loop for ever
        (writes_status("failed", "The disk is full") + "; mkdir checkpoints/step_2; exec sleep 60", 1),
        ("exit 1", 1),  # refused, beside an earlier job's status
    ],
    ids=["finished", "stop file", "SIGINT", "SIGUSR1", "time limit", "crash", "crash loop", "hopeless", "refused"],
)
def test_the_exit_code_says_whether_to_run_again(launch, stand_in, tmp_path, torchrun, code):
    (tmp_path / "checkpoints" / "step_1").mkdir(parents=True)
    (tmp_path / "status.json").write_text(json.dumps({"state": "finished", "step": 1, "reason": None}))
    assert launch(PYTHON=stand_in(torchrun), RETRY_EXIT_CODE="75").wait(20) == code


@pytest.mark.parametrize("code", [0, 1])
def test_it_runs_tune_without_restarts_and_leaves_run_dir_alone(launch, stand_in, tmp_path, code):
    assert launch("tune", "--out", "a b", PYTHON=stand_in(f'printf "%s\\n" "$@"; exit {code}')).wait(20) == code
    words = (tmp_path / "log").read_text().splitlines()
    assert words[-4:] == ["attnres_train", "tune", "--out", "a b"] and "--max-restarts=0" in words
    assert not any(word.startswith("--log-dir") for word in words)


def test_a_job_that_does_not_stop_is_killed(launch, stand_in, tmp_path):
    job = launch(PYTHON=stand_in(writes_status("running") + "; setsid sleep 60 & touch ready; wait"), SAVE_SECONDS="1")
    wait_until((tmp_path / "ready").exists, job)
    job.terminate()
    assert job.wait(20) == 1
    assert "SAVE_SECONDS=1" in (tmp_path / "log").read_text()


def test_slurm_runs_the_launcher_in_a_container(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/bash\nprintf "%s\\n" "$@"')
    (tmp_path / "srun").chmod(0o755)
    settings = {
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_ON_NODE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "CONTAINER_IMAGE": "a.sqsh",
    }
    environment = os.environ | settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", LAUNCHER.with_name("slurm.sbatch"), "run.dir=a b"]
    words = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=20).splitlines()
    assert {"--container-image=a.sqsh", f"--container-mounts={tmp_path}:{tmp_path}"} <= set(words)
    assert words[-2:] == ["/opt/attnres/launch/torchrun.sh", "run.dir=a b"]


def test_a_task_of_a_job_array_trains_its_member_and_requeues_only_itself(tmp_path):
    programs = {"srun": 'echo "${@: -2}"; exit 75', "squeue": "echo RUNNING", "scontrol": 'echo "$@"'}
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{line}")
        (tmp_path / name).chmod(0o755)
    numbers = {"JOB_NUM_NODES": 1, "CPUS_ON_NODE": 4, "JOB_ID": 70, "ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 2}
    environment = os.environ | {f"SLURM_{name}": str(number) for name, number in numbers.items()}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1", "LAUNCHER": str(LAUNCHER)}
    command = ["bash", LAUNCHER.with_name("slurm.sbatch"), "--multirun", "run.seed=0,1,2"]
    assert subprocess.check_output(command, env=environment, text=True, timeout=20) == "--member 2\nrequeue 70_2\n"
