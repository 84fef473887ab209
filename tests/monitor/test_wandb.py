"""W&B, with its real client offline."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

from attnres_train.monitor import wandb_run
from attnres_train.training import trainer
from attnres_train.training.bad_steps import TooManyBadStepsError
from small import metrics_of, status_of
from wandb_server import wandb_server


def without_login(home):
    for name in [name for name in os.environ if name.startswith(("WANDB_API", "WANDB_MODE", "WANDB_IDENTITY"))]:
        del os.environ[name]
    # Were a login found after all, the client would talk to a closed port on this machine.
    os.environ.update(WANDB_PROJECT="from-the-environment", WANDB_NAME="mine", WANDB_NOTES="from the environment")
    os.environ.update(HOME=str(home), NETRC=str(home / "none"), WANDB_BASE_URL="http://127.0.0.1:1")


def wandb_records(path):
    """The records of a .wandb file: a log of blocks, as in LevelDB, of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


SECRET = "local-" + "5ec2e7" * 6 + "abcd"


def crash_at(step, home):
    without_login(home)
    os.environ["WANDB_API_KEY"] = SECRET
    accept = trainer.accept_step

    def crashing(loss, grad_norm, progress, *others):
        if progress.step + 1 == step:
            raise TooManyBadStepsError("a crash")  # after which nothing is saved
        return accept(loss, grad_norm, progress, *others)

    trainer.accept_step = crashing


def test_restarts_share_one_wandb_run_on_the_training_steps_axis(train, tmp_path):
    """One restart comes before the first checkpoint, and one goes back from step 8 to step 5."""
    overrides = "train.steps=9 checkpoint.every=5 wandb.mode=offline wandb.group=ours wandb.tags=[a,b]"
    overrides += " data.val_fraction=0.98"
    outputs = [train(2, overrides, code=1, before=partial(crash_at, step, tmp_path)) for step in (3, 9)]
    assert "no login" in train(2, f"{overrides} wandb.mode=online", before=partial(without_login, tmp_path)).stdout

    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(files) == 3
    assert {run.run_id for run in runs} == {json.loads((tmp_path / "run" / "run.json").read_text())["id"]}
    assert {"model", "residual", "parallel"} <= {item.key for item in runs[0].config.update}
    assert any(record.metric.step_metric == "step" for record in records)
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [row["step"] for row in history if "loss" in row] == [1, 2, *range(1, 9), 6, 7, 8, 9]
    assert [row["step"] for row in history if any(key.startswith("depth/mixing") for key in row)] == [9]
    assert {"perf/seconds_left", "moe/load_max/layer_01", "data/loss/text"} <= history[-1].keys()
    assert {(run.run_group, *run.tags, run.notes) for run in runs} == {("ours", "a", "b", "from the environment")}
    assert {record.alert.title for record in records if record.HasField("alert")} == {"A source is about to repeat"}
    for logged, row in zip((row for row in history if "loss" in row), metrics_of(tmp_path / "run"), strict=True):
        assert {key: value for key, value in logged.items() if not key.startswith(("_", "depth/", "moe/"))} == row

    assert {run.project for run in runs} == {"from-the-environment"} and {run.display_name for run in runs} == {"mine"}

    with wandb_server() as server:
        environment = os.environ | {
            "HOME": str(tmp_path),
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": "local-" + "a" * 40,
        }
        command = [sys.executable, "-m", "wandb", "sync", *(file.parent for file in files)]
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=120)
    synced = list(map(json.loads, server.history))
    assert [row["step"] for row in synced] == [1, 2, *range(1, 9), 6, 7, 8, 9]
    assert [row["depth/mixing"]["caption"] for row in synced if "depth/mixing" in row] == ["step 9"]
    assert [row["_step"] for row in synced] == list(range(1, 15))

    assert SECRET not in str(outputs)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def stall_wandb(home):
    import wandb

    without_login(home)
    wandb.Run.log = lambda *_, **__: time.sleep(600)
    wandb_run.FINISH_SECONDS, wandb_run._BACKLOG = 0.5, 2


def test_a_stalled_wandb_never_stops_training(train, tmp_path):
    assert "stopped taking rows" in train(1, "wandb.mode=offline", before=partial(stall_wandb, tmp_path)).stdout
    assert status_of(tmp_path / "run")["state"] == "finished"


# As in a sweep whose last run finishes, though an earlier one has failed. Forked ranks run no exit hooks.
FAILS_AFTER_A_STALL = """
import atexit, pathlib, psutil, sys
from attnres_train.monitor import wandb_run
from attnres_train.loading import load_config

atexit.register(print, "another library's hook")
wandb_run.FINISH_SECONDS = 0.5
run = wandb_run.WandbRun(load_config(["wandb.mode=offline", "run.dir=."]), "stalled")
(service,) = psutil.Process().children()
pathlib.Path("service").write_text(str(service.pid))
service.suspend()
run.finish(failed=False)
sys.exit(1)
"""


def test_a_stalled_wandb_neither_holds_up_the_exit_nor_changes_its_code(tmp_path):
    command, environment = [sys.executable, "-c", FAILS_AFTER_A_STALL], os.environ | {"HOME": str(tmp_path)}
    try:
        with (tmp_path / "log").open("w") as log:  # the frozen service would hold a pipe open
            code = subprocess.call(command, cwd=tmp_path, env=environment, stdout=log, stderr=log, timeout=60)
    finally:
        with suppress(ProcessLookupError):
            os.kill(int((tmp_path / "service").read_text()), signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert "W&B did not finish" in output and "Traceback" not in output
    assert "another library's hook" in output
    assert code == 1


def break_wandb(home):
    import wandb

    without_login(home)
    wandb.Run.log = lambda *_, **__: 1 / 0


def test_a_failing_wandb_never_stops_training(train, tmp_path):
    outcome = train(1, "wandb.mode=offline", before=partial(break_wandb, tmp_path))
    assert outcome.stdout.count("W&B failed") == 1
    assert len(metrics_of(tmp_path / "run")) == 6
