"""Reads YAML files, for us and for Hydra. Hydra's own reader takes only plain UTF-8, and names no way out."""

import io
import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.text import as_text

MOST_CHARACTERS = 2**20
MOST_LEVELS = 32
MOST_VALUES = 100_000  # with aliases written out
LEFT_OPEN = "<left open>"  # stands for ???, which Hydra would replace with the default
_OCTAL_OR_SEXAGESIMAL = re.compile(r"[-+]?(0[0-9_]+|[0-9_]+(:[0-5]?[0-9])+(\.[0-9_]*)?)")


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    """The file's text, and its keys."""
    try:
        with path.open("rb") as file:
            text = as_text(file).read(MOST_CHARACTERS + 1)
        require(len(text) <= MOST_CHARACTERS, f"{path} has over {MOST_CHARACTERS:,} characters. Is it a configuration?")
        content = OmegaConf.load(io.StringIO(_as_meant(text, path)))
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        advice = "Indent YAML with spaces, not tabs." if mark and text.startswith("\t", mark.index) else "Correct it."
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}. {advice}") from None
    if not isinstance(content, DictConfig):
        raise InputError(f"{path} must hold keys and values, not a list.")
    return text, content


def _as_meant(text: str, path: Path) -> str:
    """Checks the limits, and quotes what YAML 1.1 would misread: it takes 0100 for 64, and 1:30 for 90."""
    quoted: list[tuple[int, int, str]] = []
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent) and event.end_mark:
            end = event.end_mark.index
            if event.value == "???":
                quoted.append((end - 3 - 2 * bool(event.style), end, LEFT_OPEN))
            elif not event.style and not event.tag and _OCTAL_OR_SEXAGESIMAL.fullmatch(event.value):
                quoted.append((end - len(event.value), end, event.value))
        require(
            len(opened) <= MOST_LEVELS and values <= MOST_VALUES,
            f"{path} is nested over {MOST_LEVELS} levels deep, or has over {MOST_VALUES:,} values. Check its brackets.",
        )
    for start, end, value in reversed(quoted):
        text = f'{text[:start]}"{value}"{text[end:]}'
    return text


class YamlFolder(FileConfigSource):
    """A folder of Hydra's search path, written yaml://FOLDER, whose files go through `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        text, content = read_yaml(Path(self.path, self._normalize_file_name(config_path)))
        return ConfigResult(self.provider, self.full_path(), content, self._get_header_dict(text))
