"""From the words of `--tasks` to the harness's tasks."""

import difflib
import os
from collections.abc import Iterator, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from attnres_parallel.errors import InputError, require
from attnres_train.config.compose import SHIPPED

PAPER = SHIPPED / "paper_tasks.yaml"


class Tasks(TaskManager):  # type: ignore[misc]
    """Checks the names and the permission to execute code, before any task's data or Python is loaded."""

    def __init__(self, words: Sequence[str], allows_code: bool) -> None:
        specs = (str(PAPER) if word == "paper" else expanduser(word) for word in words)
        self.specs, self.allows_code = list(dict.fromkeys(specs)), allows_code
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
            raise InputError(
                f"The harness cannot load --tasks {' '.join(self.specs)}: {type(error).__name__}: {error}\n"
                "Check the task's file, and that its data set can be downloaded or is in Hugging Face's cache."
            ) from None
        for name, task in loaded["tasks"].items():  # one that is a Python class says so only now
            is_safe = not getattr(task, "UNSAFE_CODE", False)
            require(self.allows_code or is_safe, f"The task {name} executes code. Give --allow-code.")
        return loaded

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
            config, name = item, str(item.get("group") or item.get("task"))
            members = item["task"] if isinstance(item.get("task"), list) else []
            if not members and name in self.task_index and "dataset_path" not in item:
                members = [name]  # one of the harness's, with other settings
        if config.get("unsafe_code"):
            yield name
        for member in members:
            yield from self._executing_code(member)


def _read(path: str) -> dict[str, Any]:
    require(Path(path).is_file(), f"--tasks {path}: no such file. Correct the path.")
    try:
        config: dict[str, Any] = load_yaml(path, resolve_func=False)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --tasks {path}: {error}") from None
    require(config.get("task"), f"--tasks {path} has no `task` key, so it is no task or group of the harness.")
    return config
