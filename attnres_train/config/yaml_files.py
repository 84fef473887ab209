"""Reads YAML files, for us and for Hydra. Hydra's own reader takes only plain UTF-8, and names no way out."""

import io
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.runtime.errors import InputError
from attnres_train.files.text import as_text


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    """The file's text, and its keys."""
    try:
        with path.open("rb") as file:
            text = as_text(file).read()
        content = OmegaConf.load(io.StringIO(text))
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        advice = "Indent YAML with spaces, not tabs." if mark and text.startswith("\t", mark.index) else "Correct it."
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}. {advice}") from None
    if not isinstance(content, DictConfig):
        raise InputError(f"{path} must hold keys and values, not a list.")
    return text, content


class YamlFolder(FileConfigSource):
    """A folder of Hydra's search path, written yaml://FOLDER, whose files go through `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        text, content = read_yaml(Path(self.path, self._normalize_file_name(config_path)))
        return ConfigResult(self.provider, self.full_path(), content, self._get_header_dict(text))
