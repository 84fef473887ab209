"""`attnres eval`: the loss against training's, and the real harness on tasks from local files."""

import json
import math
import os
import re
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.utils.collect_env
import yaml

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.trained import Trained
from attnres_train.commands.main import main
from attnres_train.config.compose import SHIPPED
from harness_tasks import KINDS, keep_to, write_task
from ranks import reserved_ports, run_command, run_ranks
from small import metrics_of
from trained_run import commands, logits_of, outcomes_of

DOCUMENTS = ["def wrap(text):\n    return text", "naïve 日本語, and so on"]


def results_of(outcome):
    assert outcome.code == 0, outcome
    return json.loads(outcome.stdout)


def edited(run, to, **sections):
    """A copy of the run's checkpoint, as if trained with other keys."""
    trained = Trained.at(str(run))
    config = {name: section | sections.get(name, {}) for name, section in trained.manifest.config.items()}
    replace(trained.manifest, config=config).write(shutil.copytree(trained.path, to))
    return to


@pytest.fixture
def prepared(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    assert main(["prepare", str(tmp_path / "in.jsonl"), "--out", str(tmp_path / "other"), "--workers", "1"]) == 0
    return tmp_path / "other"


def nats_of_windows(run, each):
    """Each is a list of windows, whose tokens but the first are scored."""
    with logits_of(run) as logits:
        losses = torch.nn.functional.cross_entropy
        return [sum(float(losses(logits(w[:-1]), torch.tensor(w[1:]), reduction="sum")) for w in own) for own in each]


def test_the_loss_is_trainings_and_counts_every_token_and_byte(trained_run, prepared, corpus, tmp_path):
    apart = edited(trained_run, tmp_path / "apart", data={"separate_documents": True})
    own_data = ["--data", prepared, "--seq-len", 21, "--json"]
    default, more, whole, separate, both, table = commands(
        ["eval", trained_run, "--json"],
        ["eval", trained_run, "--json", "--limit", 1000, "--batch", 32],
        ["eval", trained_run, *own_data],
        ["eval", apart, *own_data],
        ["eval", trained_run, "--data", prepared, corpus, "--limit", 2, "--json"],
        ["eval", trained_run],
    )
    default, whole, both = map(results_of, (default, whole, both))
    assert default["loss"] == pytest.approx(metrics_of(trained_run)[-1]["val_loss"], rel=1e-6)
    assert (default["step"], default["tokens"]) == (8, 2 * 4 * 16)
    assert results_of(more)["tokens"] > default["tokens"]
    assert f"{default['loss']:.4f}" in table.stdout and "bits/byte" in table.stdout

    ids = np.fromfile(f"{prepared}.bin", np.uint16).tolist()
    windows = [ids[first : first + 22] for first in range(0, len(ids) - 1, 21)]
    assert [len(window) for window in windows] == [22, 22, 18] and ids[31] == 256
    cut = [windows[0], ids[21:33], ids[32:43], windows[2]]
    ((nats, nats_apart),) = run_ranks(1, nats_of_windows, trained_run, [windows, cut])
    text_bytes = len("".join(DOCUMENTS).encode()) - 1
    expected = {"loss": nats / 59, "perplexity": math.exp(nats / 59), "bits_per_byte": nats / math.log(2) / text_bytes}
    assert whole["sources"][str(prepared)] == pytest.approx(expected | {"tokens": 59}, rel=1e-5)
    assert results_of(separate)["loss"] == pytest.approx(nats_apart / 59, rel=1e-5)
    assert nats_apart != pytest.approx(nats, rel=1e-4)
    sizes = [Path(f"{prefix}.bin").stat().st_size // 2 - 1 for prefix in (prepared, corpus)]
    assert both["loss"] == pytest.approx(np.average([own["loss"] for own in both["sources"].values()], weights=sizes))

    # Two copies of two ranks each, and a length that two ranks cannot split.
    first, *others = run_command(4, "eval", trained_run, *own_data, "--batch", 1)
    assert results_of(first)["sources"][str(prepared)] == pytest.approx(expected | {"tokens": 59}, rel=1e-5)
    assert others == [(0, "", "")] * 3


def without_the_harness():
    sys.modules["lm_eval"] = None


def test_bad_input(trained_run, prepared, tmp_path):
    foreign = tmp_path / "foreign"
    for ending in (".bin", ".idx", ".meta.json"):
        shutil.copy(f"{prepared}{ending}", f"{foreign}{ending}")
    metadata = Path(f"{foreign}.meta.json")
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"tokenizer": "gpt", "vocab_size": 999, "max_token_id": 998})
    )
    cases = {
        "holds no checkpoint": [tmp_path],
        "names no held-out data": [edited(trained_run, tmp_path / "a", data={"val_fraction": 0})],
        "Cannot open the run's held-out data": [edited(trained_run, tmp_path / "b", data={"paths": ["moved"]})],
        "has changed since": [edited(trained_run, tmp_path / "c", data={"paths": [str(prepared)]})],
        "prepared with the tokenizer gpt": [trained_run, "--data", foreign],
        "Leave out the ending": [trained_run, "--data", f"{prepared}.bin"],
        "--seq-len 8 needs --data": [trained_run, "--seq-len", 8],
    }
    elsewhere = edited(trained_run, tmp_path / "d", data={"paths": ["moved"], "val_paths": [str(prepared)]})
    *outcomes, validation = commands(*(["eval", *words] for words in [*cases.values(), [elsewhere, "--json"]]))
    for message, outcome in zip(cases, outcomes, strict=True):
        assert outcome[:2] == (2, "") and message in outcome.stderr, outcome
    assert results_of(validation)["tokens"] == 48
    (outcome,) = run_command(1, "eval", trained_run, "--tasks", "mmlu", before=without_the_harness)
    assert outcome.code == 2 and "pip install '.[eval]'" in outcome.stderr


def test_the_harness_has_the_papers_tasks_but_for_cmath():
    """By their files: the harness takes a quarter of a minute to index them."""
    folder = Path(find_spec("lm_eval").origin).with_name("tasks")
    places = "mmlu/default mmlu_pro gpqa/n_shot bbh/cot_fewshot arc hellaswag triviaqa gsm8k mgsm/native_cot"
    places += " hendrycks_math humaneval mbpp cmmlu ceval"
    text = "\n".join(path.read_text() for place in places.split() for path in (folder / place).glob("*.yaml"))
    known = set(re.findall(r'^"?(task|group)"?: "?([\w-]+)', text, re.MULTILINE))
    members = yaml.safe_load((SHIPPED / "paper_tasks.yaml").read_text())["task"]
    assert len(members) == 14
    for member in members:
        if isinstance(member, str):
            assert {("task", member), ("group", member)} & known
        elif isinstance(member.get("task"), list):
            assert {("task", name) for name in member["task"]} <= known
        else:  # a group that is named as a task would pass that name on to all its members
            assert next(iter(member.items())) in known
    assert not [path for path in folder.iterdir() if "cmath" in path.name]


def record_answers(kind):
    """What a class of model answers the harness, by method."""
    answers = {}

    def recording(name):
        method = getattr(kind, name)
        return lambda self, requests: answers.setdefault(name, method(self, requests))

    for name in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        setattr(kind, name, recording(name))
    return answers


def refuse_malformed_files(path):
    """Inside a rank that has paid for importing the harness."""
    from attnres_train.evaluation.tasks import PAPER, Tasks, _read

    assert _read(str(PAPER))
    groups = ["{group: g, task: choice}", "{group: g, task: [1]}", "{group: [g], task: [choice]}", "task: [choice]"]
    cases = dict.fromkeys([*groups, "{group: g, task: [{group: h, task: [{num_fewshot: 1}]}]}"], "neither a task")
    for text, message in (cases | {"{task: choice, num_fewshot: 1}": "member of a group"}).items():
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            Tasks([str(path)], False, 32)


def score_answers_that_merge_with_their_prompt(adapter_class):
    adapter = adapter_class(None, batch=1, length=8)
    adapter.tok_encode = lambda text: re.findall("ab|.", text)
    adapter._loglikelihood_tokens = lambda requests: [request[1:] for request in requests]
    found = adapter.loglikelihood([SimpleNamespace(args=pair) for pair in [("xa", "b"), ("xa", "c"), ("y ", "z")]])
    assert found == [(["x"], ["ab"]), (["x"], ["a", "c"]), (["y"], [" ", "z"])]


def ours_and_theirs(run, tasks, folder, failing, ports):
    """On two ranks. Afterwards the first also runs the harness's own back end on the export."""
    keep_to(folder)
    from lm_eval.tasks._index import TaskIndex

    from attnres_train.evaluation.harness import Adapter, format_scores

    build = TaskIndex.build  # this folder stands in for the harness's own, which is slow to index
    TaskIndex.build = staticmethod(lambda paths: build([folder / "tasks"] if paths else []))

    if os.environ["RANK"] == "0":
        refuse_malformed_files(folder / "malformed.yaml")
        score_answers_that_merge_with_their_prompt(Adapter)
    failures, answers = [], record_answers(Adapter)
    for port, words in zip(ports, [*failing, None], strict=True):
        os.environ["MASTER_PORT"] = str(port)
        if words:
            failures += outcomes_of([["eval", run, "--tasks", *words]])
    assert not answers  # each was refused before the model ran
    (outcome,) = outcomes_of([["eval", run, "--tasks", *tasks, "--seq-len", 32, "--batch", 3, "--chunk", 20, "--json"]])
    if os.environ["RANK"] != "0":
        return failures, outcome
    os.environ.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")

    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    assert outcomes_of([["export", run, "--out", folder / "export", "--dtype", "float32"]])[0].code == 0
    expected = record_answers(HFLM)
    model = HFLM(str(folder / "export"), device="cpu", dtype="float32", max_length=32, trust_remote_code=True)
    report = simple_evaluate(model, tasks=list(KINDS))
    return failures, outcome, answers, expected, report["results"], format_scores(report)


def test_the_harness_scores_a_run_as_its_own_back_end_scores_the_export(trained_run, tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    tasks = [tmp_path / "group.yaml", [write_task(folder, kind, kind) for kind in KINDS][-1]]
    tasks[0].write_text("group: mine\ntask: [{task: choice}, written]")
    (tmp_path / "unsafe.yaml").write_text("group: unsafe\ntask: [choice, {group: inner, task: [{task: code}]}]")
    write_task(folder, "code", "written", unsafe_code=True)
    cold = {"do_sample": True, "temperature": -1, "max_gen_toks": 2}
    failing = {
        "no sandbox: code.": [tmp_path / "unsafe.yaml"],
        "Did you mean written?": ["writen"],
        "leaves its prompts no room in a context of 6": [
            tasks[1],
            folder / "code.yaml",
            "--allow-code",
            "--seq-len",
            6,
        ],
        "The harness cannot load": [write_task(tmp_path, "lost", "choice", dataset_kwargs={"data_files": "none"})],
        "no such file": [tmp_path / "none.yaml"],
        "cannot run --tasks": [write_task(tmp_path, "late", "choice", doc_to_text="{{question[0].upper()}}")],
        "a temperature of at least 0": [write_task(tmp_path, "cold", "written", generation_kwargs=cold)],
    }
    with reserved_ports(len(failing) + 1) as ports:
        by_rank = run_ranks(2, ours_and_theirs, trained_run, tasks, tmp_path, [*failing.values()], ports, timeout=240)
    (failures, outcome, answers, expected, scores, table), (other_failures, other) = by_rank
    for message, failure in [*zip(failing, failures, strict=True), *zip(failing, other_failures, strict=True)]:
        assert failure[:2] == (2, "") and message in failure.stderr, failure
    assert other[:2] == (0, "")

    assert answers["generate_until"] == expected["generate_until"] and any(answers["generate_until"])
    assert answers["loglikelihood_rolling"] == pytest.approx(expected["loglikelihood_rolling"], rel=1e-5)
    (found, greedy), (wanted, their_greedy) = (zip(*each["loglikelihood"], strict=True) for each in (answers, expected))
    assert found == pytest.approx(wanted, rel=1e-5) and greedy == their_greedy and len(found) == 12
    accuracy = scores["choice"]["acc,none"], scores["choice"]["acc_stderr,none"]
    assert ["choice", "0", "acc", *(f"{each:.4f}" for each in accuracy)] in map(str.split, table.splitlines())
    assert 0 < results_of(outcome)["cut_prompts"] < results_of(outcome)["requests"]
    results = results_of(outcome)["results"]
    for task in KINDS:
        metrics = {key: value for key, value in scores[task].items() if isinstance(value, float)}
        assert metrics and {key: results[task][key] for key in metrics} == pytest.approx(metrics, rel=1e-5)
