"""From the files, folders and globs of the command line to an ordered list of files."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.prepare.progress import Skipped
from attnres_train.prepare.splits import require_one_split
from attnres_train.prepare.writer import ENDINGS, dataset_paths


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that `prepare` is to read."""

    path: Path
    size: int
    named: bool  # by the user, so it must be read; one found in a folder or by a glob may be skipped


def find_files(inputs: Sequence[str], prefix: str, skipped: Skipped, join_splits: bool = False) -> list[InputFile]:
    """Keeps the order of the inputs, sorts within each, and lists no file twice."""
    outputs = {os.path.realpath(path) for path in dataset_paths(prefix)}
    files: dict[str, InputFile] = {}
    try:
        for given in inputs:
            require(given, "an INPUT is empty. Give a file, a folder or a glob.")
            for path, named in _expand(Path(given), skipped):
                real_path = os.path.realpath(path)
                if not named and _is_prepared(path):
                    skipped.add("prepared data file", path)
                elif not named and _is_bookkeeping(path):
                    skipped.add("`datasets` bookkeeping file", path)
                elif real_path in outputs:
                    raise InputError(f"--out {prefix} would overwrite the input {path}. Choose another prefix.")
                elif real_path in files:
                    skipped.add("repeated file", path)
                else:
                    size = path.stat().st_size
                    require(path.is_file(), f"{path} is a pipe or a device. Save its content to a file first.")
                    files[real_path] = InputFile(path, size, named)
        if not join_splits:  # over all inputs, since a shell makes several of one pattern
            require_one_split(inputs[0] if len(inputs) == 1 else "the input", [file.path for file in files.values()])
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    return list(files.values())


def _expand(given: Path, skipped: Skipped) -> Iterator[tuple[Path, bool]]:
    # What exists is taken literally, so that a name may hold brackets.
    if given.exists():
        matches = [given]
    else:
        pattern = os.path.expanduser(given)
        matches = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        problem = "no file matches" if glob.has_magic(pattern) else "no such file or folder:"
        require(matches, f"{problem} {given}. Check the path; relative ones start at {Path.cwd()}.")

    walked = None
    for match in matches:
        if walked is not None and match.is_relative_to(walked):
            continue  # `**` matches a folder and then everything in it
        if match.is_dir():
            walked = match
            yield from ((path, False) for path in _walk(match, skipped, above=()))
        else:
            yield match, match == given


def _walk(folder: Path, skipped: Skipped, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:
        skipped.add("circular link", folder)
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            skipped.add("hidden folder" if path.is_dir() else "hidden file", path)
        elif path.is_dir():
            yield from _walk(path, skipped, above=(*above, folder.resolve()))
        else:
            yield path


def _is_prepared(path: Path) -> bool:
    """Whether this is one file of a dataset and another lies beside it. A lone `.bin` could be anything."""
    for ending in ENDINGS:
        if path.name.endswith(ending):
            return sum(sibling.exists() for sibling in dataset_paths(str(path).removesuffix(ending))) >= 2
    return False


def _is_bookkeeping(path: Path) -> bool:
    """`datasets` keeps these beside its tables. Its caches repeat their rows."""
    names = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    is_beside = (path.name == "state.json" or path.match("cache-*.arrow")) and path.with_name(names[0]).exists()
    return is_beside or path.name in names
