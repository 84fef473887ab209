"""A checkpoint as the commands that use a model see it: weights, configuration and tokenizer, and no job."""

import json
from dataclasses import dataclass
from functools import cached_property
from os.path import expanduser
from pathlib import Path

from attnres_parallel.errors import require
from attnres_train.checkpoint.folder import newest_first
from attnres_train.checkpoint.storage import MANIFEST, Manifest
from attnres_train.config.schema import Config
from attnres_train.config.typed import build
from attnres_train.prepare.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Trained:
    path: Path
    manifest: Manifest

    @classmethod
    def at(cls, origin: str) -> "Trained":
        """`origin` is a checkpoint, or a run whose newest one is meant."""
        folder = Path(expanduser(origin))
        require(folder.is_dir(), f"{origin} is no folder. Give a run.dir, or one of its checkpoints.")
        path = find_checkpoint(folder)
        require(path, f"{origin} holds no checkpoint. Give a run.dir that has saved one, or one of its checkpoints.")
        assert path
        return cls(path, Manifest.read(path))

    @cached_property
    def config(self) -> Config:
        return build(Config, self.manifest.config).on_torch()

    def tokenizer(self, choice: str | None) -> Tokenizer:
        """That of the training data, unless `choice` names another."""
        files = [metadata for source in self.manifest.data for metadata in source["metadata"] if metadata]
        if choice is None:
            names = sorted({metadata["tokenizer"] for metadata in files})
            found = f"names the tokenizers {json.dumps(names)}" if names else "does not name its tokenizer"
            require(len(names) == 1, f"The training data of {self.path} {found}. Give one with --tokenizer.")
            (choice,) = names
            require(
                not choice.startswith("/") or Path(choice).exists(),
                f"The training data of {self.path} was made with {choice}, which is gone. Give --tokenizer a copy.",
            )
        tokenizer, size = load_tokenizer(choice), self.config.model.vocab_size
        for metadata in files:
            require(
                (tokenizer.vocab_size, tokenizer.eod_id) == (metadata["vocab_size"], metadata["eod_id"]),
                f"The tokenizer {choice} has {tokenizer.vocab_size} ids and ends documents with {tokenizer.eod_id}, "
                f"but {self.path} was trained on {metadata['vocab_size']} and {metadata['eod_id']}. "
                f"Give --tokenizer a copy of {metadata['tokenizer']}.",
            )
        require(
            tokenizer.vocab_size <= size,
            f"The tokenizer {choice} has {tokenizer.vocab_size} ids, the model {size}. Give another --tokenizer.",
        )
        return tokenizer


def find_checkpoint(origin: Path) -> Path | None:
    """`origin` itself, or the newest of a run or of its `checkpoints` folder."""
    if (origin / MANIFEST).exists():
        return origin
    return next(iter(newest_first(origin / "checkpoints") or newest_first(origin)), None)
