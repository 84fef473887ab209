"""The GPU queue's logic, on toy jobs. Its real jobs are rehearsed by `make gpu-queue ARGS=--rehearse`."""

import inspect
import json
import os
import signal
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import psutil
import pytest

import toy_jobs
from attnres_parallel.runtime.errors import InputError
from benchmarks.gpu_check.__main__ import PARTS
from benchmarks.gpu_queue import __main__ as command
from benchmarks.gpu_queue import findings, kernel_cache, kit, tables
from benchmarks.gpu_queue.job import Job
from benchmarks.gpu_queue.jobs import JOBS
from benchmarks.gpu_queue.kernel_cache import KernelCache
from benchmarks.gpu_queue.results import Result, Results
from benchmarks.gpu_queue.run import Run
from benchmarks.gpu_queue.schedule import matches, pending, startable
from benchmarks.gpu_queue.source import ROOT, source_hash

MACHINE = {"card": "A card", "card_id": "1", "versions": {"torch": "2.11"}}


def toy(name, function="give", *arguments, **fields):
    return Job(name, "", f"toy_jobs:{function}", arguments or (("x", 1) if function == "give" else ()), **fields)


def result(job, status="passed", source="today", day=1, **fields):
    return replace(Result(job, source, status, f"2027-01-0{day}", MACHINE), **fields)


def owned(*results, is_rehearsal=False):
    held = Results(is_rehearsal)
    held.add(results)
    return held


def names(jobs):
    return [job.name for job in jobs]


@pytest.fixture
def piece(tmp_path, monkeypatch):
    """Runs a piece from nothing but the files of the one before. Returns its verdict and the saved results."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT, ROOT / "parallel", ROOT / "tests"])))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    path = tmp_path / "gpu.json"
    (tmp_path / "clock").touch()
    clock = SimpleNamespace(monotonic=lambda: toy_jobs.now(tmp_path), sleep=time.sleep)
    for module in ("piece", "process"):
        monkeypatch.setattr(f"benchmarks.gpu_queue.{module}.time", clock)

    def saved():
        results = Results(is_rehearsal=False)
        if path.exists():
            results.read(path)
        return results

    def run(jobs, seconds=500):
        kernels = KernelCache(tmp_path / "kernels", "today")
        queue = Run(saved(), "today", MACHINE, tmp_path, kernels, [path], tmp_path / "log")
        passed = queue.piece(jobs, clock.monotonic() + seconds, again=False)
        return passed, {job.name: saved().of(job.name, "today") for job in jobs}

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_a_piece_records_each_ending_and_the_next_repeats_none(piece, tmp_path):
    jobs = [
        toy("warm", warms=("good",)),
        toy("broken", "crash"),
        toy("wrong", "give", "passed", 0),
        toy("peer", needs=("no_such_module",)),
        toy("good", "give", "step_ms", 3),
    ]
    passed, first = piece(jobs)
    assert not passed
    assert first.pop("warm") is None
    assert [each.status for each in first.values()] == ["failed", "failed", "skipped", "passed"]
    assert "the kernel is broken" in first["broken"].output
    assert first["good"].figures == {"step_ms": 3}

    passed, second = piece([*jobs[:3], replace(jobs[3], needs=()), jobs[4]])
    assert passed
    assert second["peer"].status == "passed"
    assert all(second[name] == first[name] for name in ("broken", "wrong", "good"))


def test_a_job_that_is_cut_off_has_not_failed_and_goes_on_in_the_next_piece(piece):
    jobs = [toy("short"), toy("long", "end_at_the_second_start")]
    passed, first = piece(jobs, seconds=100)
    assert passed
    assert (first["long"].status, first["long"].tries) == ("cut off", 0)
    assert piece(jobs)[1]["long"].figures == {"starts": 2}


def test_a_job_that_hangs_is_killed_with_its_ranks_and_keeps_its_figures(piece, tmp_path):
    passed, found = piece([toy("hangs", "hang", str(tmp_path / "pid"), seconds=100), toy("next")])
    assert not passed
    assert (found["hangs"].status, found["hangs"].tries, found["hangs"].figures) == ("timed out", 1, {"so far": 1})
    assert found["next"].status == "passed"
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_job_longer_than_every_piece_does_not_block_the_rest(piece, tmp_path):
    jobs = [toy("hangs", "hang", str(tmp_path / "pid")), toy("next")]
    assert piece(jobs, seconds=100)[1]["next"] is None
    assert piece(jobs, seconds=100)[1]["next"].status == "passed"


@pytest.mark.parametrize(("share", "status"), [(0.5, "passed"), (1, "failed")])
def test_running_out_of_memory_is_a_failure_only_alone(piece, share, status):
    _, found = piece([toy("large", "run_out_of_memory_once", share=share), toy("other", share=0.5)])
    assert found["large"].status == status


def test_what_is_pending():
    results = owned(
        result("passed"),
        result("failed", "failed"),
        result("stale", source="yesterday"),
        result("slow", "timed out", tries=1),
        result("hopeless", "timed out", tries=2),
        result("cut", "cut off"),
    )
    jobs = [toy(name) for name in ("slow", "hopeless", "passed", "failed", "stale", "cut", "new")]
    assert names(pending(jobs, results, "today")) == ["stale", "cut", "new", "slow"]
    assert pending(jobs, results, "today", again=True) == jobs


def test_a_warm_up_runs_once_and_only_for_a_pending_job():
    jobs = [toy("warm a", warms=("a/*",)), toy("warm b", warms=("b/*",)), toy("a/1"), toy("b/1")]
    assert names(pending(jobs, owned(result("a/1")), "today")) == ["warm b", "b/1"]
    assert names(pending(jobs, owned(), "today", warmed=["warm b"])) == ["warm a", "a/1", "b/1"]


def test_checks_share_the_machine_and_a_timed_job_has_it_alone():
    large, medium, small = (toy(str(share), share=share, seconds=30) for share in (0.7, 0.5, 0.1))
    timed = toy("timed", seconds=300)
    assert startable([large, medium, small, timed], [], 500, most=8) == [large, small]
    assert startable([large, small], [], 500, most=1) == [large]
    assert startable([timed, small], [medium], 500, most=8) == []
    assert startable([timed, small], [], 500, most=8) == [timed]
    assert startable([small], [timed], 500, most=8) == []
    assert startable([timed, small], [], 20, most=8) == [small]


def test_a_verdict_outlasts_a_later_try_without_one_in_any_order_of_merging():
    history = [
        result("a", "failed", "first", day=1),
        result("a", "passed", "second", day=2),
        result("a", "cut off", "third", day=3),
    ]
    for order in (history, history[::-1], history + history):
        results = owned(*order)
        assert results.best_known("a") == history[1]
        assert [results.of("a", each.source) for each in history] == [None, *history[1:]]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The files that `merge` rewrites."""
    for name in ("docs/hardware.md", "benchmarks/results/gpu.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "COMMITTED", tmp_path / "benchmarks/results/gpu.json")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("checkout")
def test_merge_adds_results_rewrites_the_tables_and_hands_the_kernels_on(monkeypatch):
    before = command._committed().best_known("check/layouts")
    owned(result("check/kda", "failed", date="2999-01-01")).write(Path("out/gpu.json"))
    binary = os.urandom(2500)
    Path("old/triton").mkdir(parents=True)
    Path("old/triton/kernel.cubin").write_bytes(binary)
    KernelCache(Path("old"), "today").note_warmed("warm-up/a")
    monkeypatch.setattr(kernel_cache, "_PART_BYTES", 2000)
    assert KernelCache(Path("old"), "today").pack(Path("out"))

    assert command.main(["merge", "out", "--kit", "kit"]) == 0
    assert command._committed().best_known("check/layouts") == before
    assert "| KDA | Yes | `check/kda` failed on " in Path("docs/hardware.md").read_text()
    assert len(list(Path("kit").iterdir())) == 2
    new = KernelCache(Path("new"), "today")
    new.unpack(Path("kit"))
    assert Path("new/triton/kernel.cubin").read_bytes() == binary
    assert new.warmed() == ["warm-up/a"]


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    ("change", "message"),
    [({"rehearsal": True}, "a rehearsal"), ({"format_version": 2}, "format version 2"), ({"results": 3}, "no results")],
)
def test_merge_refuses_what_is_no_result_of_a_gpu(change, message, capsys):
    path = Path("out/gpu.json")
    owned(result("check/kda")).write(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    before = command.COMMITTED.read_bytes()
    assert command.main(["merge", "out", "--kit", "kit"]) == 2
    assert message in capsys.readouterr().err
    assert command.COMMITTED.read_bytes() == before


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("attnres_train/model/moe.py", True),
        ("parallel/attnres_parallel/linear.py", True),
        ("configs/model/tiny.yaml", True),
        ("benchmarks/speed/rows.py", True),
        ("benchmarks/results/run/config.yaml", False),
        ("attnres_train/__pycache__/cli.pyc", False),
        ("docs/performance.md", False),
        ("tests/model/test_model.py", False),
    ],
)
def test_the_source_is_the_code_and_the_configs(path, counts, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True)
    hashes = set()
    for text in ("a", "b"):
        (tmp_path / path).write_text(text)
        hashes.add(source_hash(tmp_path))
    assert len(hashes) == 1 + counts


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


DEFAULT_STEP = {"step_ms": 100, "spread_ms": 2, "losses": [12.0, 11.9], "grad_norms": [3.0, 2.0]}


@pytest.mark.parametrize(
    ("figures", "training", "verdict"),
    [
        ({}, result("train/tuned"), "Promote: 0.900 x"),
        ({}, result("train/tuned", "failed"), "Right and faster, but train/tuned must pass"),
        ({}, result("train/tuned", source="yesterday"), "Right and faster, but train/tuned must pass"),
        ({"step_ms": 99}, result("train/tuned"), "Right, not faster"),
        ({"losses": [12.0, 11.95]}, result("train/tuned"), "Wrong"),
        ({"grad_norms": [3.0, 2.1]}, result("train/tuned"), "Wrong"),
        ({"grad_norms": [3.0, None]}, result("train/tuned"), "Wrong"),
    ],
)
def test_a_path_is_promoted_only_if_it_is_right_and_faster(figures, training, verdict):
    candidate = findings.Candidate("own", checks=("train/tuned",))
    own = result("own", figures=DEFAULT_STEP | {"step_ms": 90} | figures)
    default = result("default", figures=DEFAULT_STEP)
    assert findings.judge(candidate, own, default, {"train/tuned": training}.get).startswith(verdict)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["2.000; the target is at most 2.1"]),
        ({"machine": MACHINE | {"card_id": "2"}}, ["2.000; the target is at most 2.1. Measured on two cards"]),
        ({"machine": MACHINE | {"card": "Another card"}}, []),
        ({"source": "yesterday"}, []),
        ({"status": "timed out"}, []),
    ],
)
def test_only_results_of_one_source_and_kind_of_card_are_compared(change, expected):
    ours = replace(result("residual/ours", figures={"busy_ms": 20}), **change)
    results = owned(ours, result("residual/prenorm", figures={"busy_ms": 10}))
    assert [finding for _, finding in findings.findings(results.best_known)] == expected


def test_the_real_jobs_fit_together():
    known = names(JOBS)
    assert len(set(known)) == len(known)
    assert {f"check/{part}" for part in PARTS} <= set(known)
    named = [name for ratio in findings.RATIOS for name in ratio[:2]]
    named += [name for each in findings.CANDIDATES for name in (each.job, each.default, *each.checks)]
    named += [name for *_, jobs in tables.FEATURES for name in jobs]
    assert set(named) <= set(known)
    for job in JOBS:
        assert job.seconds < 60 * command._MINUTES, job.name
        assert all(any(matches(name, [pattern]) for name in known) for pattern in job.warms), job.name
        inspect.signature(resolve_name(job.target)).bind(None, *job.arguments)


def test_the_tables_of_what_ran_where_are_current():
    for path, text in tables.pages(ROOT, command._committed()).items():
        assert path.read_text() == text, "Run `make docs`."
