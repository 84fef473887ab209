"""`PREFIX.meta.json`: what Megatron's `.bin` and `.idx` do not say about their tokens."""

import dataclasses
import json
from dataclasses import dataclass

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.files.disk import require_format
from attnres_train.files.remote import AnyPath, any_path

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """A permanent format: releases may add keys, and raise the version only if a key changes its meaning."""

    format_version: int = FORMAT_VERSION
    tokenizer: str  # "bytes", a name on the Hugging Face Hub, or an absolute path
    vocab_size: int  # one more than the largest id that the tokenizer can make
    eod_id: int
    max_token_id: int  # the largest id in the .bin
    documents: int
    tokens: int  # with the end-of-document ids
    text_bytes: int  # the documents' size as UTF-8
    checksum: str  # "sha256:" and the digest of the .bin
    tokenizer_fingerprint: str = ""  # release 0.1 wrote none
    mask_checksum: str = ""  # like `checksum`, of the .mask; empty if every token is scored
    tokenizer_checksum: str = ""  # of the .tokenizer.zip, which `bytes` has only with chats
    hashes_checksum: str = ""  # of the .hashes, which only a large dataset has
    chat_template: str = ""  # a hash of the template that wrote its chats
    plain_start: int = 0  # in data with a mask: the tokens of the documents without answers, which lie together
    plain_stop: int = 0

    @property
    def identity(self) -> TokenizerIdentity:
        return TokenizerIdentity(self.tokenizer, self.vocab_size, self.eod_id, self.tokenizer_fingerprint)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"


def metadata_path(prefix: str) -> AnyPath:
    return any_path(f"{prefix}.meta.json")


def read_metadata(prefix: str) -> Metadata | None:
    """Returns None for data without metadata, such as that of Megatron's own tools."""
    path = metadata_path(prefix)
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise _damaged(path, f"it is not JSON: {error}") from error
    if not isinstance(stored, dict):
        raise _damaged(path, "it is not a JSON object")

    if isinstance(version := stored.get("format_version"), int):
        require_format(path, version, FORMAT_VERSION)
    fields = [field for field in dataclasses.fields(Metadata) if field.name in stored or field.default not in ("", 0)]
    for field in fields:
        if field.name not in stored:
            raise _damaged(path, f"{field.name} is missing")
        value = stored[field.name]
        if type(value) is not field.type or (isinstance(value, int) and value < 0):
            raise _damaged(path, f"{field.name} is {value!r}")
    return Metadata(**{field.name: stored[field.name] for field in fields})


def _damaged(path: AnyPath, reason: str) -> InputError:
    return InputError(f"{path} is damaged ({reason}). Copy it again, or run `attnres prepare` again.")
