"""The product deletes or replaces only what it has written, and one store of checkpoints has one writer."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train import __version__
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.commands.main import main
from attnres_train.files.disk import staging
from attnres_train.files.remote import Remote
from attnres_train.huggingface.hub import keep_originals
from attnres_train.monitor.run_folder import append_row
from attnres_train.report.runs import load_runs
from faults import at_step
from ranks import run_command, run_ranks
from small import rows_in
from stored import RELEASE_0_2, put_back

QUICK = "model.layers=1 eval.every=0 diagnostics.every=0 checkpoint.every=1"
SCHEMES = pytest.mark.parametrize("scheme", ["", "file://"])


def put(path, text="theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_in(store):
    return sorted(int(path.parent.name[5:]) for path in store.glob("step_*[0-9]/manifest.json"))


@SCHEMES
@pytest.mark.parametrize("name", ["step_500/model.safetensors", "step_00000002/manifest.json"])
def test_another_programs_checkpoint_keeps_a_new_run_out(train, tmp_path, scheme, name):
    before = {put(tmp_path / "store" / name): b"theirs"}
    assert name.split("/")[0] in train(1, f"{QUICK} checkpoint.dir={scheme}{tmp_path}/store", code=2).stderr
    assert contents_of(tmp_path / "store") == before


@SCHEMES
def test_pruning_leaves_what_others_have_put_into_the_store(train, tmp_path, scheme):
    store = tmp_path / "store"
    keys = f"{QUICK} checkpoint.keep=1 checkpoint.dir={scheme}{store}"
    train(1, f"{keys} train.stop_at=3")
    shutil.copytree(store / "step_00000003", store / "step_00000001")
    names = ["step_2/model.safetensors", "step_00000003/notes.txt", "step_9.partial/a", "step_0.deleting/b"]
    theirs = [put(store / name) for name in names]
    train(1, f"{keys} train.stop_at=5")
    assert steps_in(store) == [1, 5] and all(path.exists() for path in theirs)
    assert os.listdir(store / "step_00000003") == ["notes.txt"]  # noqa: PTH208

    newer = put(store / "step_00000006" / "manifest.json")
    assert "no checkpoint that this run has written" in train(1, keys, code=2).stderr
    assert newer.exists()


@SCHEMES
def test_a_copy_of_a_run_does_not_get_its_store_and_a_moved_run_does(train, tmp_path, scheme):
    store, run = tmp_path / "store", tmp_path / "run"
    keys = f"{QUICK} checkpoint.dir={scheme}{store}"
    train(1, f"{keys} train.stop_at=2")
    before = contents_of(store)
    shutil.copytree(run, tmp_path / "copy")
    assert "belongs to the run in" in train(1, keys, "copy", code=2).stderr
    run.rename(tmp_path / "moved")
    train(1, keys, code=2)  # as on a second machine: a new folder at the same path
    shutil.rmtree(run)
    shutil.copytree(tmp_path / "moved", run)
    assert f"delete {scheme}{store}/owner.json" in train(1, keys, code=2).stderr  # and a copy there
    assert contents_of(store) == before
    assert "after step 2" in train(1, f"{keys} train.stop_at=3", "moved").stdout

    (store / "owner.json").unlink()
    assert "after step 3" in train(1, keys).stdout
    train(1, keys, "moved", code=2)


def test_a_copy_made_of_links_gets_neither_the_store_nor_the_logs(train, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    keys = f"{QUICK} checkpoint.dir={tmp_path / 'store'}"
    train(1, f"{keys} train.stop_at=2")
    shutil.copytree(run, copy, copy_function=os.link)
    logged = (copy / "metrics.jsonl").read_bytes()
    assert "after step 2" in train(1, f"{keys} train.stop_at=3").stdout
    assert (copy / "metrics.jsonl").read_bytes() == logged
    assert "belongs to the run in" in train(1, keys, "copy", code=2).stderr


def without_locks_and_with_a_rival(words):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock = unsupported
    alone = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "MASTER_PORT")}
    at_step(2, 0, partial(subprocess.run, [sys.executable, "-m", "attnres_train", *words], env=alone, check=True))


@pytest.mark.slow
def test_without_locks_only_the_newer_job_saves(train, train_words, tmp_path):
    keys = f"{QUICK} checkpoint.background=false"
    rival = partial(without_locks_and_with_a_rival, train_words(f"{keys} checkpoint.every=0 train.stop_at=5"))
    assert "Another job has taken over" in train(1, keys, code=1, before=rival).stderr
    assert steps_in(tmp_path / "run" / "checkpoints") == [1, 5]


def test_a_runs_own_folder_of_checkpoints_is_no_store_for_another_but_may_be_copied_with_it(train, tmp_path):
    train(1, f"{QUICK} train.stop_at=2")
    keys = f"{QUICK} checkpoint.dir={tmp_path}/run/checkpoints"
    assert "belongs to the run in" in train(1, keys, "rival", code=2).stderr
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    train(1, QUICK, "copy")
    assert [steps_in(tmp_path / name / "checkpoints") for name in ("run", "copy")] == [[1, 2], [4, 5, 6]]


@pytest.mark.parametrize(
    ("keys", "kept"),
    [("checkpoint.keep_every=2", [2]), ("checkpoint.keep=0", [1, 2, 3]), ("stages.a.first_step=2", [1, 3])],
)
def test_what_was_kept_for_good_stays_without_its_key(train, tmp_path, keys, kept):
    train(1, f"{QUICK} {keys} train.stop_at=3")
    train(1, f"{QUICK} checkpoint.keep=1")
    assert steps_in(tmp_path / "run" / "checkpoints") == [*kept, 6]


def test_a_run_of_release_0_2_keeps_its_store_and_what_it_kept_for_good(tmp_path):
    put_back(tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    words = ["train", "-cn", "run/config.yaml", "train.stop_at=25", "checkpoint.keep_every=0"]
    for more, code in [("run.dir=copy", 2), ("run.dir=run", 0), ("run.dir=copy", 2)]:
        (outcome,) = run_command(1, *words, more, before=partial(os.chdir, tmp_path))
        assert outcome.code == code, outcome
    assert steps_in(tmp_path / "store") == [13, 20, 25]


def requests_of_a_run(words):
    calls, call = [], Remote._call
    Remote._call = lambda self, method, *a, **k: (calls.append(method), call(self, method, *a, **k))[1]
    begun, save = [], Checkpoints.save
    Checkpoints.save = lambda *a: (begun.append(len(calls)), save(*a))[1]
    assert main(words) == 0
    return [after - before for before, after in pairwise(begun)]


def test_a_save_makes_no_more_requests_as_kept_checkpoints_add_up(train_words, tmp_path):
    keys = f"{QUICK} train.steps=9 checkpoint.keep=2 checkpoint.keep_every=1 checkpoint.dir=file://{tmp_path}/store"
    (requests,) = run_ranks(1, requests_of_a_run, train_words(keys))
    assert len(set(requests[2:])) == 1


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "status.json", "run.json", "lock"])
def test_a_users_file_in_a_new_run_dir_is_not_replaced(train_words, tmp_path, capsys, name):
    before = {put(tmp_path / "run" / name, "{}"): b"{}"}
    assert main(train_words()) == 2
    assert f"holds {name}, which no run has written" in capsys.readouterr().err
    assert contents_of(tmp_path / "run") == before


def test_edits_of_a_saved_configuration_are_kept_and_each_start_is_recorded(train, tmp_path):
    run = tmp_path / "run"
    train(1, f"{QUICK} train.stop_at=1")
    train(1, f"{QUICK} train.stop_at=2")
    edited = put(run / "config.yaml", "# my notes\n" + (run / "config.yaml").read_text()).read_text()
    train(1, f"{QUICK} train.stop_at=3")
    assert [path.read_text() for path in run.glob("config.*.yaml")] == [edited]

    starts = rows_in(run / "starts.jsonl")
    assert [(row["step"], row["version"]) for row in starts] == [(step, __version__) for step in range(3)]
    assert bool(starts[0]["commit"]) == (RELEASE_0_2.parents[2] / ".git").exists()


def test_only_the_runs_own_copies_of_a_models_files_are_replaced(tmp_path):
    first, second = {"tokenizer.json": b"a"}, {"config.json": b"b"}
    keep_originals(first, tmp_path / "run")
    keep_originals(second, tmp_path / "run")
    kept = tmp_path / "run" / "pretrained"
    assert [path.name for path in kept.glob("*.json")] == ["config.json"]
    put(kept / "tokenizer.json")
    before = contents_of(kept)
    for origin in (first, {}):
        with pytest.raises(InputError, match=r"tokenizer\.json is not this run's"):
            keep_originals(origin, tmp_path / "run")
    assert contents_of(kept) == before


def test_scores_of_abandoned_weights_are_not_reported(train, tmp_path):
    run = tmp_path / "run"
    train(1, f"{QUICK} checkpoint.keep=0 train.stop_at=4")
    for step in (2, 4):
        append_row(run, "evals", {"step": step, "results": {"task": {"acc,none": step}}})
    train(1, f"{QUICK} data.skip_steps=[[3,3]]")
    assert load_runs([run])[0].metrics["eval/task/acc"] == {2: 2}
    assert [row["step"] for row in rows_in(run / "abandoned_evals.jsonl")] == [4]


@pytest.mark.parametrize("name", ["out.bin", "out.idx", "out.mask", "out.meta.json"])
def test_prepare_replaces_only_its_own_dataset(tmp_path, capsys, name):
    words = ["prepare", str(put(tmp_path / "in.txt")), "--out", str(tmp_path / "out"), "--workers", "1"]
    theirs = put(tmp_path / name)
    assert main(words) == 2 and f"would replace {theirs}" in capsys.readouterr().err
    assert theirs.read_text() == "theirs"
    theirs.unlink()
    assert main(words) == main(words) == 0


@pytest.mark.parametrize("name", ["step.png", "step.svg", "step.PDF"])
def test_a_timeline_replaces_only_an_earlier_one(tmp_path, capsys, name):
    words = ["plan", "--world", "1", "--timeline", str(tmp_path / name)]
    assert [main(words), main(words)] == [0, 0]
    (tmp_path / name).write_text("mine")
    assert main(words) == 2 and "would be overwritten" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_in_the_place_of_the_drafts_is_not_cleared(tmp_path):
    theirs = put(tmp_path / ".out.partial" / "file")
    with pytest.raises(InputError, match="holds other files"), staging(theirs.parent, "out"):
        pass
    assert theirs.exists()


def test_a_report_replaces_only_what_an_earlier_one_wrote(tmp_path):
    words = ["report", str(RELEASE_0_2 / "run"), "--out"]
    put(tmp_path / "theirs" / "report.json", json.dumps({"figures": ["plot.png"]}))
    put(tmp_path / "theirs" / "plot.png")
    assert main([*words, str(tmp_path / "ours")]) == 0
    put(tmp_path / "ours" / "index.html")
    before = contents_of(tmp_path)
    assert [main([*words, str(tmp_path / name)]) for name in ("theirs", "ours")] == [2, 2]
    assert contents_of(tmp_path) == before
