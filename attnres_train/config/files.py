"""Finds and reads a user's YAML files, in whatever encoding their editor chose."""

import codecs
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.errors import InputError, require
from attnres_train.config.overrides import GROUPS

_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def find_file(name: str, search: list[Path]) -> Path:
    folders = [*search[:-1], Path.cwd()]
    for path in (folder / (name + ending) for folder in folders for ending in (".yaml", ".yml", "")):
        if path.is_file():
            return path.resolve()
    raise InputError(
        f"--config-name {name}: no such file in {', '.join(map(str, folders))}. Give its folder with --config-dir."
    )


def read_file(path: Path) -> dict[str, Any]:
    try:
        # As bytes, so that the YAML parser sees a byte-order mark and picks the encoding.
        content = OmegaConf.to_container(OmegaConf.load(io.BytesIO(path.read_bytes())))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        detail = " ".join(str(error).replace('in "<file>", ', "at ").split())
        advice = "Save it as UTF-8." if isinstance(error, yaml.reader.ReaderError) else "Correct the file."
        if "'\\t'" in detail:
            advice = "Indent YAML with spaces, not tabs."
        raise InputError(f"Cannot read {path}: {detail}. {advice}") from None
    require(isinstance(content, dict), f"{path} must hold keys and values, not a list.")
    values = cast(dict[str, Any], content)
    require("hydra" not in values, f"{path} has a `hydra` section, which would have no effect. Remove it.")
    for group in GROUPS:
        require(
            isinstance(values.get(group, {}), dict),
            f"{path} has `{group}: {values.get(group)}`. Give it keys, or choose a group under `defaults:`.",
        )
    return values


@contextmanager
def without_byte_order_marks(search: list[Path]) -> Iterator[list[Path]]:
    """Hydra reads only plain UTF-8, and a mark hides `# @package`. Clean copies of such files go ahead of them."""
    with tempfile.TemporaryDirectory() as scratch:
        readable = []
        for number, folder in enumerate(search):
            copies = Path(scratch, str(number))
            copies.mkdir()
            for path in [*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]:
                with suppress(OSError, UnicodeError):  # Hydra will say so, if the file is needed
                    _copy_if_marked(path, copies / path.relative_to(folder))
            readable += [copies, folder]
        yield readable


def _copy_if_marked(path: Path, copy: Path) -> None:
    data = path.read_bytes()
    for mark, encoding in _ENCODINGS.items():
        if data.startswith(mark):
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(data.decode(encoding).encode())
