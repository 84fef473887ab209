"""Small tasks for lm-evaluation-harness, which need no network."""

import json
import os

import huggingface_hub.constants
import torch
import yaml

QUESTIONS = [
    {"question": "def wrap(text, width", "choices": ["=70", "zqx", ", self"], "answer": 0},
    {
        "question": "a much longer one, which the context cuts: 日本語 and self.",
        "choices": ["e", "t", "é"],
        "answer": 1,
    },
    {"question": "    ", "choices": [" ", "  ", "~"], "answer": 2},
    {"question": "", "choices": ["if", "else", "    "], "answer": 2},
]
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e ", "\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_task(folder, name, kind, **keys):
    (data := folder / "questions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in QUESTIONS))
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "doc_to_text": "{{question}}.", "target_delimiter": ""} | KINDS[kind] | keys
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder / f"{name}.yaml"


def keep_to(folder):
    os.environ.update(HF_HOME=str(folder / "cache"), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # it has read the variable already
    torch.utils.collect_env.get_pretty_env_info = str  # it runs pip, for a field that nobody reads
