"""Every format says its version, and every command that reads a newer one refuses it and changes nothing."""

import json
import shutil
from pathlib import Path

import pytest

from attnres_train.commands.main import main
from ranks import run_command

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA, RUN, CHECKPOINT = "words.meta.json", "run/run.json", "run/checkpoints/step_00000003/manifest.json"
EXPORT = "export/config.json"
RESUME = "train -cn run/config.yaml train.stop_at=null parallel.pp=1 parallel.tp=1"
START = f"{RESUME} run.dir=new --check checkpoint.init_from"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "version_1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "export_1", tmp_path / "export")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("file", "command"),
    [
        (DATA, f"{RESUME} --check"),
        (DATA, "eval run --data words"),
        (RUN, RESUME),
        (RUN, f"{RESUME} --check"),
        (RUN, "report run --out new"),
        (CHECKPOINT, f"{START}=run"),
        (CHECKPOINT, "eval run"),
        (CHECKPOINT, "generate run --prompt a"),
        (CHECKPOINT, "export run --out new"),
        (EXPORT, f"{START}=export"),
    ],
)
def test_a_newer_format_is_refused(stored, file, command):
    key = "attnres_format_version" if file == EXPORT else "format_version"
    content = json.loads((stored / file).read_text())
    assert content[key] == 1
    newest = 2 if file == CHECKPOINT else 1
    (stored / file).write_text(json.dumps(content | {key: newest + 1}))
    before = sorted(stored.rglob("*"))

    (outcome,) = run_command(1, *command.split())
    assert outcome.code == 2
    assert f"{file} has format version {newest + 1}, and this release reads up to {newest}. Upgrade" in outcome.stderr
    assert sorted(stored.rglob("*")) == before


def test_plan_prints_its_version(capsys):
    assert main(["plan", "--world", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format_version"] == 1


def test_eval_prints_its_version(stored):
    (outcome,) = run_command(1, "eval", "run", "--limit", "1", "--json")
    assert json.loads(outcome.stdout)["format_version"] == 1
