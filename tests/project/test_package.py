import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from attnres_train.commands.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


def test_the_wheel_finds_its_configs_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, timeout=120)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert {path.name for path in site.glob("*") if "-" not in path.name} == {"attnres_train", "attnres_parallel"}
    assert len(list(site.glob("*/py.typed"))) == 2 and list(site.rglob("*.jinja"))

    # The marker shows that the wheel's configs were read, and not the checkout's.
    (site / "attnres_train" / "configs" / "residual" / "full.yaml").write_text("name: full\nblock_size: 77")
    (tmp_path / "mine.yaml").write_text("model: {layers: 9}")
    command = [sys.executable, "-m", "attnres_train", "train", "-cn", "mine", "residual=full", "--cfg", "job"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60).stdout
    assert all(line in printed for line in ("layers: 9", "block_size: 77", "experts: 8"))


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_help_imports_nothing_slow(words):
    command = [sys.executable, "-X", "importtime", "-m", "attnres_train", *words, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "usage: attnres" in process.stdout
    assert not {"torch", "hydra", "numpy"} & {line.rpartition("| ")[2].strip() for line in process.stderr.splitlines()}


def importers_of(package, *folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if any(name.partition(".")[0] == package for name in names):
                yield path.name


def test_the_packages_keep_their_boundaries():
    drop_in = set(importers_of("megatron", "attnres_train/megatron"))
    assert set(importers_of("megatron", "parallel", "attnres_train")) - drop_in == {"mcore.py"}
    assert set(importers_of("deepspeed", "parallel", "attnres_train")) == {"package.py"}


def test_every_class_says_what_it_is_for():
    paths = [path for folder in ("attnres_train", "parallel") for path in (ROOT / folder).rglob("*.py")]
    classes = [
        node for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)
    ]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_the_version_is_the_same_everywhere(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = capsys.readouterr().out.removeprefix("attnres-train ").strip()
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
