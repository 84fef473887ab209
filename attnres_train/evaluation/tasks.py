"""From the words of `--tasks` to the harness's tasks."""

import difflib
import math
import os
from collections.abc import Iterator, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import yaml
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.compose import SHIPPED
from attnres_train.inference.generation import Request
from attnres_train.inference.sampling import Sampling

PAPER = SHIPPED / "paper_tasks.yaml"

_DEFAULT_MAX_TOKENS = 256  # the harness's own
_HARMLESS_OPTIONS = [("num_beams", 1), ("repetition_penalty", 1)]


class Tasks(TaskManager):  # type: ignore[misc]
    """Checks the names and the permission to execute code, before any task's data or Python is loaded."""

    def __init__(self, words: Sequence[str], allows_code: bool, length: int) -> None:
        """`length` is the model's context."""
        specs = (str(PAPER) if word == "paper" else expanduser(word) for word in words)
        self.specs = list(dict.fromkeys(specs))
        self.allows_code = allows_code
        self.length = length
        self._words = " ".join(words)
        files = {spec: _read(spec) for spec in self.specs if spec.endswith((".yaml", ".yml"))}
        # Indexing the harness's own tasks takes a quarter of a minute, so files that cannot name one go without.
        super().__init__(include_defaults=any("group" in files.get(spec, ["group"]) for spec in self.specs))
        executing = sorted({name for spec in self.specs for name in self._executing_code(files.get(spec, spec))})
        require(
            allows_code or not executing,
            f"These tasks execute code that the model writes, with your rights and no sandbox: {', '.join(executing)}. "
            "Leave them out, or give --allow-code on a machine that may be harmed.",
        )
        for path, config in files.items():
            if name := config.get("group"):  # by its path, the harness would take the list of members for its name
                require(name not in self.task_index, f"--tasks {path}: the name {name} is taken. Rename the group.")
                self.task_index[name] = Entry(name, Kind.GROUP, Path(path).resolve(), config)
                self.specs[self.specs.index(path)] = name
        if allows_code:
            os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the metric behind HumanEval and MBPP asks once more

    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # a task is its author's code and downloads, which raise anything
            advice = "Check the task's file, and that its data set can be downloaded or is in Hugging Face's cache."
            raise self.failure("load", error, advice) from None
        for name, task in loaded["tasks"].items():  # one that is a Python class says so only now
            is_safe = not getattr(task, "UNSAFE_CODE", False)
            require(self.allows_code or is_safe, f"The task {name} executes code. Give --allow-code.")
            options = getattr(task.config, "generation_kwargs", None)
            if options and task.OUTPUT_TYPE == "generate_until":  # refused now, rather than after hours of other tasks
                blank_request(name, options, self.length)
        return loaded

    def failure(self, verb: str, error: Exception, advice: str) -> InputError:
        return InputError(f"The harness cannot {verb} --tasks {self._words}: {type(error).__name__}: {error}\n{advice}")

    def _executing_code(self, item: str | dict[str, Any]) -> Iterator[str]:
        """`item` is a name, a file's content, or a member of a group."""
        if isinstance(item, str):
            nearest = [] if item in self.task_index else difflib.get_close_matches(item, self.all_tasks, n=1)
            require(
                item in self.task_index,
                f"The harness has no task {item}. {f'Did you mean {nearest[0]}? ' if nearest else ''}"
                "`lm-eval ls tasks` lists them all. A file of your own must end in .yaml.",
            )
            entry = self.task_index[item]
            config = entry.cfg or {}
            members = config.get("task", sorted(entry.tags)) if entry.kind in (Kind.GROUP, Kind.TAG) else []
            name = item
        else:
            config = item
            name = str(item.get("group") or item.get("task"))
            members = item["task"] if isinstance(item.get("task"), list) else []
            if not members and name in self.task_index and "dataset_path" not in item:
                members = [name]  # one of the harness's, with other settings
        if config.get("unsafe_code"):
            yield name
        for member in members:
            yield from self._executing_code(member)


def blank_request(task: str, generation_kwargs: dict[str, Any], length: int) -> Request:
    """What the task asks for each prompt, without the prompt."""
    options = dict(normalize_gen_kwargs(generation_kwargs, _DEFAULT_MAX_TOKENS))
    most = options.pop("max_gen_toks")
    stops = tuple(filter(None, options.pop("until")))
    temperature, top_k, top_p = (options.pop(key, None) for key in ("temperature", "top_k", "top_p"))
    sampling = Sampling()
    if options.pop("do_sample"):
        top_k = int(top_k or 0)
        sampling = Sampling(
            float(1 if temperature is None else temperature), top_k if top_k > 0 else None, float(top_p or 1)
        )
    require(
        0 <= sampling.temperature < math.inf and 0 < sampling.top_p <= 1 and all(isinstance(s, str) for s in stops),
        f"The task {task} has the generation_kwargs {generation_kwargs}. Give texts for until, a temperature of at "
        "least 0, and a top_p between 0 and 1.",
    )
    unknown = sorted(key for key, value in options.items() if (key, value) not in _HARMLESS_OPTIONS)
    require(
        not unknown,
        f"The task {task} sets {', '.join(unknown)} in its generation_kwargs, which this command "
        "lacks. Remove that, or run the harness on the folder that `attnres export` writes.",
    )
    require(
        0 < most < length,
        f"The task {task} generates up to {most} tokens, which leaves its prompts no room in a "
        f"context of {length}. Raise --seq-len.",
    )
    return Request([], most, 0, sampling, stops)


def _read(path: str) -> dict[str, Any]:
    require(Path(path).is_file(), f"--tasks {path}: no such file. Correct the path.")
    try:
        config: dict[str, Any] = load_yaml(path, resolve_func=False)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --tasks {path}: {error}") from None
    require(config.get("task"), f"--tasks {path} has no `task` key, so it is no task or group of the harness.")
    require(
        _is_task_or_group(config),
        f"--tasks {path} is neither a task (`task: NAME`) nor a group (`group: NAME` and `task: [MEMBER, ...]`, where "
        "a member is a name, a task or a group). Correct those two keys.",
    )
    require(
        "group" in config or config.keys() & {"dataset_path", "custom_dataset", "class"},
        f"--tasks {path} has no dataset_path. To change one of the harness's tasks, make it the member of a group.",
    )
    return config


def _is_task_or_group(config: Any, is_member: bool = False) -> bool:
    """The harness would take a group whose `task` is no list for an empty one."""
    if not isinstance(config, dict):
        return isinstance(config, str)
    if "group" not in config:
        return isinstance(config.get("task"), str)
    members = config.get("task", [] if is_member else None)  # a member may just name one of the harness's groups
    if not (isinstance(config["group"], str) and isinstance(members, list)):
        return False
    return all(_is_task_or_group(member, is_member=True) for member in members)
