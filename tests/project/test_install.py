"""The declared releases of torch, the check at start-up, the pins and `make install-check` agree."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from attnres_parallel.runtime.errors import InputError
from attnres_parallel.runtime.requirements import require_torch

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = list(map(Requirement, PROJECT["dependencies"]))
DECLARED = {each.name: each.specifier for each in reversed(REQUIREMENTS)}  # the first is the widest
MINORS = [f"2.{minor}" for minor in range(30)]
FIXTURES = ROOT / "tests" / "fixtures" / "version_1"


def is_admitted(version, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    try:
        require_torch()
    except InputError:
        return False
    return True


def test_start_up_admits_the_declared_releases_of_torch_and_no_others(monkeypatch):
    for version in ["1.13.1", "3.0.0", *(f"{minor}.{patch}" for minor in MINORS for patch in ("0", "1+cu130"))]:
        assert is_admitted(version, monkeypatch) == (version in DECLARED["torch"]), version


def test_the_install_check_tries_both_ends_of_the_declared_range():
    oldest, *_, newest = DECLARED["torch"].filter(MINORS)
    assert re.findall(r"^TORCH_ENDS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE) == [
        f"{oldest}.0 {newest}.*"
    ]


def test_each_pin_is_a_declared_release():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    for name, releases in DECLARED.items():
        assert pins[name] in releases, name


@pytest.mark.parametrize(
    "command",
    [
        "train -cn run/config.yaml train.stop_at=null parallel.pp=1 parallel.tp=1 --check",
        pytest.param("verify", marks=pytest.mark.slow),
        pytest.param("eval run", marks=pytest.mark.slow),
        pytest.param("generate run --prompt a", marks=pytest.mark.slow),
    ],
)
def test_another_torch_is_refused_without_a_traceback(command, tmp_path):
    (tmp_path / "torch-2.17.0.dist-info").mkdir()
    (tmp_path / "torch-2.17.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.17.0\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), str(ROOT / "parallel")])}
    words = [sys.executable, "-m", "attnres_train", *command.split()]
    process = subprocess.run(words, cwd=FIXTURES, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2, process.stderr
    assert re.fullmatch(
        r"attnres \w+: error: attnres-train needs torch .*, not 2\.17\.0\. Run: pip .*\n", process.stderr
    )
