"""The files that define a tokenizer, and the archive in which prepared data and checkpoints carry them."""

import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.text import as_text

Files = Mapping[str, bytes]  # by their paths within a model's folder
Templates = str | dict[str, str] | None  # a chat template, or several by name

DEFINITION, SETTINGS, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
CONFIG, TEMPLATE = "config.json", "chat_template.jinja"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the class of transformers that follows tokenizer.json as it is
# The vocabularies of other libraries, which `convert_tokenizer.py` reads where a folder has no tokenizer.json.
FOREIGN = (
    "tekken.json", "tiktoken.model", "tokenizer.model", "tokenizer.model.v*", "spiece.model", "sentencepiece.model",
)  # fmt: skip
VOCABULARIES = (DEFINITION, *FOREIGN, "vocab.json", "vocab.txt", "sentencepiece.bpe.model")
_EDITED = (
    SETTINGS, "special_tokens_map.json", "added_tokens.json", CONFIG, GENERATION, "chat_template.*",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
KEPT = "pretrained"  # the folder in `run.dir` with the settings and tokenizer of the model that the run began from
PATTERNS = (*VOCABULARIES, "merges.txt", "tokenization_*.py", *_EDITED)
ARCHIVE = "tokenizer.zip"
_NOTES = "trained.json"


def matching(files: Files, patterns: tuple[str, ...]) -> list[str]:
    return [name for pattern in patterns for name in sorted(files) if fnmatch(name, pattern)]


def files_in(folder: Path, patterns: tuple[str, ...] = PATTERNS) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def read_folder(folder: Path) -> dict[str, bytes]:
    """Reads a folder's tokenizer and settings. The files that people edit become plain UTF-8."""
    edited = files_in(folder, _EDITED)
    files = {}
    for path in files_in(folder):
        try:
            with path.open("rb") as file:
                files[path.relative_to(folder).as_posix()] = (
                    as_text(file).read().encode() if path in edited else file.read()
                )
        except UnicodeError as error:
            raise InputError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return files


def read_files(name: str, may_download: bool = True) -> dict[str, bytes]:
    """Reads the tokenizer of a folder, of one file with the settings beside it, or of a name on the Hub."""
    path = Path(name)
    if not os.access(name, os.F_OK):
        import huggingface_hub

        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=list(PATTERNS), local_files_only=not may_download
        )
        return read_folder(Path(folder))
    if path.is_dir():
        return read_folder(path)
    if not matching({path.name: b""}, VOCABULARIES):
        usual_name = "tokenizer.model" if ".model" in path.suffixes else DEFINITION
        return {"tekken.json" if path.name.startswith("tekken") else usual_name: path.read_bytes()}
    files = read_folder(path.parent)
    others = set(matching(files, VOCABULARIES)) - {path.name}
    return {name: content for name, content in files.items() if name not in others}


def json_in(files: Files, name: str) -> dict[str, Any]:
    """Returns the object in one of the files, which is empty if there is no such file."""
    try:
        content = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise InputError(f"The model's {name} is no valid JSON ({error}). Correct it, or copy it again.") from None
    require(isinstance(content, dict), f"The model's {name} holds no JSON object. Correct it, or copy it again.")
    return dict(content)


def as_json(content: object) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def templates_in(files: Files) -> Templates:
    """Finds the chat templates in the order in which transformers looks: their own files, and then the settings."""
    named = {Path(name).stem: files[name].decode() for name in matching(files, ("additional_chat_templates/*",))}
    if TEMPLATE in files:
        named["default"] = files[TEMPLATE].decode()
    require(all(map(str.strip, named.values())), f"The model's {TEMPLATE} is empty. Copy it again, or delete it.")
    if named:
        return named["default"] if list(named) == ["default"] else named
    found = json_in(files, SETTINGS).get("chat_template") or json_in(files, "chat_template.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else found


def end_ids_in(files: Files) -> list[int]:
    """Returns the ids at which a model's own settings stop generating."""
    found = json_in(files, GENERATION).get("eos_token_id")
    if found is None:
        found = json_in(files, CONFIG).get("eos_token_id")
    return [number for number in (found if isinstance(found, list) else [found]) if isinstance(number, int)]


def write_folder(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@dataclass(frozen=True)
class TokenizerArchive:
    """All that turns text and chats into a model's ids. It is stored as a ZIP file."""

    tokenizer: Files = field(default_factory=dict)  # of the training data; `bytes` has no files
    pretrained: Files = field(default_factory=dict)  # of the open model that the weights began from
    chat_template: Templates = None  # the one that wrote the chats in the training data
    context_length: int = 0  # the longest sequences of the runs that the weights began from

    def to_bytes(self) -> bytes:
        """The same content gives the same bytes, and an empty archive gives none."""
        if self == TokenizerArchive():
            return b""
        entries = {_NOTES: as_json({"chat_template": self.chat_template, "context_length": self.context_length})}
        entries |= {f"tokenizer/{name}": content for name, content in self.tokenizer.items()}
        entries |= {f"pretrained/{name}": content for name, content in self.pretrained.items()}
        stored = io.BytesIO()
        with zipfile.ZipFile(stored, "w") as archive:
            for name, content in sorted(entries.items()):
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return stored.getvalue()

    @classmethod
    def from_bytes(cls, stored: bytes, origin: object) -> "TokenizerArchive":
        folders: dict[str, dict[str, bytes]] = {"tokenizer": {}, "pretrained": {}}
        try:
            with zipfile.ZipFile(io.BytesIO(stored)) as archive:
                notes = json.loads(archive.read(_NOTES))
                for name in archive.namelist():
                    # These names become paths, so none may lead out of a folder.
                    if found := re.fullmatch(r"(tokenizer|pretrained)/((?:additional_chat_templates/)?\w[^/]*)", name):
                        folders[found[1]][found[2]] = archive.read(name)
            return cls(folders["tokenizer"], folders["pretrained"], notes["chat_template"], notes["context_length"])
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
            raise InputError(f"{origin} is damaged ({error}). Copy it again.") from None
