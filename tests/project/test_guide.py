"""The guide's five steps, as it gives them."""

import json
import os
import re
import shlex
import sysconfig
from functools import partial
from pathlib import Path

import pytest

from ranks import run_command
from small import status_of

GUIDE = (Path(__file__).parents[2] / "docs" / "guide.md").read_text().partition("## A model of real size")[0]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", GUIDE, re.MULTILINE | re.DOTALL)


def enter(folder):
    os.chdir(folder)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["WANDB_MODE"] = "disabled"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_five_steps_lead_from_a_corpus_to_an_export(tmp_path):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for name, files in {"train": modules[1:60], "held_out": modules[60:64]}.items():
        (folder := tmp_path / "corpus" / name).mkdir(parents=True)
        (folder / "a.jsonl").write_text("".join(f"{json.dumps({'text': file.read_text()})}\n" for file in files))
    (tmp_path / "mine.yaml").write_text(*blocks("yaml"))
    printed = ""
    for line in "".join(blocks("sh")).splitlines():
        if command := re.match(r"(?:attnres|torchrun .*node (\d) -m attnres_train) (.*)", line):
            world, words = int(command[1] or 1), shlex.split(command[2])
            outcome = run_command(world, *words, before=partial(enter, tmp_path), timeout=900)[0]
            assert outcome.code == 0, (line, outcome)
            printed += outcome.stdout
    for words in ("paired seeds", "can serve it", "equals one process", "after step 50", "vllm serve"):
        assert words in printed
    assert status_of(tmp_path / "runs" / "first")["state"] == "finished"
