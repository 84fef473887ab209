"""The manual against the code: its links lead somewhere, and its examples and those of `--help` are accepted."""

import re
import shlex
import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args, get_origin

import pytest

from attnres_train.commands.config_flags import config_from
from attnres_train.commands.main import COMMANDS, parse
from attnres_train.config.typed import key_types
from attnres_train.loading import load_config
from attnres_train.schema.config import Config
from ranks import run_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LAUNCH = re.compile(r"(?:\battnres|attnres_train) (?=[a-z]+ )|(torchrun\.sh|slurm\.sbatch) ")

on_every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def examples_in(page, language):
    return [body for kind, body in FENCE.findall(page.read_text()) if kind == language]


def commands_in(page):
    """Leaves out those that need a new scheme or the Hub, which are tested elsewhere."""
    lines = "".join(examples_in(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if LAUNCH.search(line) and not re.search("=shortcut|model=auto", line)]


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_commands(lines):
    """Parses each `attnres` command, however it is launched, and composes its configuration. Returns their names."""
    names = []
    for line in lines:
        if launch := LAUNCH.search(line):
            words = shlex.split(line[launch.end() :].partition(" > ")[0], comments=True)
            is_train = bool(launch[1]) and words[0] not in ("tune", "study")  # as the launchers decide
            name, args = parse(["train"] * is_train + [word for word in words if word != "..."])
            if "overrides" in args and "--multirun" not in words:  # a sweep's many runs would take seconds
                config_from(args)
            names.append(name)
    return names


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """Has the files that examples take for granted."""
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "benchmarks"):
        Path(name).symlink_to(ROOT / name)
    for name in ("mine.yaml", "runs/first/config.yaml", "tuned/config.yaml"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("{}")


@on_every_page
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_in(page) or examples_in(page, "yaml")], ids=lambda page: page.name
)
@pytest.mark.usefixtures("users_folder")
def test_examples_are_accepted(page):
    for text in examples_in(page, "yaml"):
        # A comment on the first line names the file. The harness's groups and a new scheme are no configurations.
        if not text.startswith(("group:", "# configs/")):
            path = Path(text.split()[1] if text.startswith("#") else "unnamed.yaml")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            if len(path.parts) == 3:
                load_config([f"{path.parent.name}={path.stem}"], [path.parts[0]])
            else:
                load_config(name=str(path))
    check_commands(commands_in(page))


@on_every_page
def test_the_keys_choices_targets_and_modules_that_a_page_names_exist(page):
    code = "\n".join([*re.findall(r"`([^`]+)`", prose_of(page)), *examples_in(page, "sh")])
    kinds = key_types(Config)
    sections = "|".join(field.name for field in fields(Config))
    keys = re.findall(rf"(?<![\w./-])((?:{sections})\.[\w.]*\w)(?![\w{{])(?:=([a-z0-9_]+))?", code)
    for key, value in keys:
        is_key = any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in kinds)
        assert is_key or key.endswith((".json", ".jsonl", ".yaml", ".safetensors", ".gguf")), key
        if value and get_origin(kinds.get(key)) is Literal:
            assert value in get_args(kinds[key]), key
    targets = re.findall(r"^make ([a-z-]+)", code, re.MULTILINE)
    assert set(targets) <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    modules = re.findall(r"-m ((?:benchmarks|attnres_train)[\w.]*)", code)
    assert all(map(find_spec, modules)), modules
    assert keys or targets or modules


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.usefixtures("users_folder")
def test_help_has_an_example_and_names_a_page(name, capsys):
    with pytest.raises(SystemExit):
        parse([name, "--help"])
    text = capsys.readouterr().out
    assert name in check_commands(re.findall(r"^  (?:attnres|torchrun) .*", text, re.MULTILINE))
    pages = re.findall(r"docs/\S+\.md", text)
    assert pages and all((ROOT / page).exists() for page in pages)


def test_the_architecture_names_files_that_exist():
    folders = (ROOT, ROOT / "attnres_train", ROOT / "parallel" / "attnres_parallel")
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", prose_of(ROOT / "docs" / "architecture.md")):
        assert any((folder / name).exists() for folder in folders), name


def put_the_example_in_place_of_rezero():
    """A new name would need a file in the package."""
    (source,) = examples_in(ROOT / "docs" / "architecture.md", "python")
    name = "attnres_train.residual.schemes.rezero"
    sys.modules[name] = ModuleType(name)
    exec(source, vars(sys.modules[name]))


def test_the_example_of_a_new_scheme_verifies_under_a_pipeline():
    words = ["verify", "experiment=quickstart", "residual=rezero", "model.layers=2", "run.device=cpu"]
    outcome = run_command(2, *words, before=put_the_example_in_place_of_rezero)[0]
    assert outcome.code == 0, outcome.stderr
    assert "This layout equals one process." in outcome.stdout
