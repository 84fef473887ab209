"""The GPU queue's logic, on toy jobs. Its real jobs are rehearsed by `make gpu-queue ARGS=--rehearse`."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from attnres_parallel.runtime.errors import InputError
from benchmarks.gpu_queue import __main__ as command
from benchmarks.gpu_queue import kit, piece
from benchmarks.gpu_queue.jobs import HEADLINES, JOBS, KDA_SECONDS, RATIOS, Job
from benchmarks.gpu_queue.results import COMMITTED, ROOT, Results
from ranks import wait_until

TOY = """
import json, pathlib, subprocess, sys, time
action, folder, *words = sys.argv[1:]
folder = pathlib.Path(folder)
if action == "hang":  # its child is in a session of its own, as torchrun's ranks are
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    (folder / "child").write_text(str(child.pid))
    time.sleep(60)
assert action != "crash", "the kernel is broken"
(folder / "trials.json").write_text("{}")
(folder / "figures.json").write_text(json.dumps({"tuned": "a=1 b=2", "words": words}))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a piece, and returns whether it passed, and the results that it saved."""
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run_piece(jobs, seconds=math.inf):
        path, saved = tmp_path / "out" / "gpu.json", Results(False)
        deadline = time.monotonic() + seconds
        passed = piece.Piece(Results(False), {}, tmp_path, [path], tmp_path / "log", deadline).run(jobs)
        saved.read(path)
        return passed, saved

    return run_piece


def toy(name, action="give", seconds=20, words="", **others):
    return Job(name, f"toy {action} {{folder}} {words}", seconds, **others)


def has_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_or_a_hang_costs_only_its_job_and_tunes_result_is_passed_on(run, tmp_path):
    jobs = [toy("early", words="{tuned}"), toy("crash", "crash"), toy("hang", "hang", 1), toy("lacks", needs="absent")]
    passed, results = run([*jobs, toy("tune", keeps=("trials.json",)), toy("late", words="{tuned}")])
    assert not passed
    assert [results.of(job.name).get("status") for job in jobs] == [None, "failed", "timed out", None]
    assert "the kernel is broken" in results.of("crash")["output"]
    assert results.figures_of("late")["words"] == ["a=1 b=2"]
    assert (tmp_path / "out" / "tune" / "trials.json").exists()
    (child,) = tmp_path.rglob("child")
    wait_until(lambda: has_gone(int(child.read_text())))
    assert [job.name for job in command.pending(jobs, results)] == ["early", "lacks"]


def test_a_piece_starts_only_what_fits_and_what_it_cuts_off_goes_last(run):
    jobs = [toy("first", seconds=900), toy("long", seconds=900), toy("short"), toy("kda", seconds=900, has_kda=True)]
    jobs.append(toy("twin", has_kda=True))
    assert [job.name for job in command.pending(jobs, run(jobs, 300)[1])] == ["long", "kda", "twin"]
    jobs = [toy("endless", "hang"), toy("next")]
    passed, results = run(jobs, 0.5)
    assert passed and command.pending(jobs, results) == jobs[::-1]


def test_a_timed_job_waits_for_the_warm_ups_but_not_for_ever(run, tmp_path, monkeypatch):
    monkeypatch.setattr(piece, "WARM_UP_SECONDS", 2)
    assert run([toy("a", warm_up="toy give {folder}"), toy("b", warm_up="toy hang {folder}")])[0]
    assert (tmp_path / "warm-ups" / "a" / "figures.json").exists()
    wait_until(lambda: has_gone(int((tmp_path / "warm-ups" / "b" / "child").read_text())))


def result(job, status="passed", date="2999", **others):
    usual = {"source": Results(False).source, "machine": {}, "figures": {}}
    return usual | {"job": job, "status": status, "date": date} | others


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["2.000; the target is at most 2.1"]),
        ({"machine": {"card_id": "2"}}, ["2.000; the target is at most 2.1. Measured on two machines"]),
        ({"source": "yesterday"}, []),
        ({"status": "timed out"}, []),
    ],
)
def test_only_passed_jobs_of_todays_source_are_compared(change, expected):
    results = Results(False)
    results.add(result("residual/ours", figures={"busy_ms": 20}, **change))
    results.add(result("residual/prenorm", figures={"busy_ms": 10}))
    assert [line.partition(": ")[2] for line in results.ratios()] == expected


@pytest.mark.parametrize("change", [{}, {"rehearsal": True}, {"format_version": 2}, {"results": 3}])
def test_merge_keeps_earlier_verdicts_and_refuses_what_is_no_result_of_a_gpu(change, tmp_path, monkeypatch):
    (tmp_path / "out" / "tune").mkdir(parents=True)
    (tmp_path / "out" / "tune" / "trials.json").touch()
    monkeypatch.setattr(command, "COMMITTED", tmp_path / "gpu.json")
    before = json.loads(shutil.copy(COMMITTED, tmp_path / "gpu.json").read_text())
    added = [result("check/layouts", "cut off"), result("new")]
    (tmp_path / "out" / "gpu.json").write_text(json.dumps(before | {"results": added} | change))
    assert command.main(["merge", str(tmp_path / "out")]) == (2 if change else 0)
    after = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert sorted(after, key=str) == sorted(before["results"] + ([] if change else added), key=str)
    assert (tmp_path / "tune" / "trials.json").exists() != bool(change)


def test_only_missing_wheels_are_unpacked_and_only_for_this_python(tmp_path):
    (tmp_path / "wheels").mkdir()

    def add_wheel(name, tag):
        with zipfile.ZipFile(tmp_path / "wheels" / f"{name}-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")

    add_wheel("pytest_timeout", "py3-none-any")
    add_wheel("absent", "py3-none-any")
    kit.unpack_wheels(tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["absent.py"]
    add_wheel("compiled", "cp39-cp39-linux_x86_64")
    with pytest.raises(InputError, match=f"--python 3.{sys.version_info.minor}"):
        kit.unpack_wheels(tmp_path, tmp_path / "site")


def test_the_queue_starts_without_the_kits_packages():
    script = "import sys, benchmarks.gpu_queue.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=os.environ, text=True).split()
    assert not {"hydra", "omegaconf", "megatron", "backports.zstd", "psutil", "charset_normalizer"} & set(loaded)


def test_the_real_jobs_fit_together():
    names = [job.name for job in JOBS]
    assert len(set(names)) == len(names) and {name for ratio in RATIOS for name in ratio[:2]} <= set(names)
    assert {f"check/{path.stem[5:]}" for path in (ROOT / "tests" / "gpu").glob("test_*.py")} <= set(names)
    assert sum(job.seconds for job in HEADLINES) < 60 * command.MINUTES > max(job.seconds for job in JOBS)
    assert sorted(JOBS, key=lambda job: job.has_kda) == JOBS
    assert all(job.limit > KDA_SECONDS + 300 for job in JOBS if job.has_kda)
