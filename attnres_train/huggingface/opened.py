"""A Hugging Face folder in the place of a checkpoint, for `eval` and `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import expanduser
from pathlib import Path

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_train.checkpoint.places import find_checkpoint
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.checkpoint.trained import Trained
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import CONFIG, TokenizerArchive, read_folder
from attnres_train.files.remote import is_url
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.hub import ADAPTER, is_hub_name, locate
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.megatron.checkpoint import find_iteration

LONGEST_CONTEXT = 4096  # by default: open models state lengths that few machines hold


@dataclass(frozen=True)
class Pretrained(Trained):
    """Its manifest is made up from config.json, and names no data."""

    path: Path

    def tokenizer(self, choice: str | None) -> Tokenizer:
        return super().tokenizer(choice or (None if self.original_tokenizer else str(self.path)))

    def load(self, shards: Sequence[Shard], control: Control) -> Trained:
        with control.error_guard():
            folder = ModelFolder(self.path, self.config)
            if control.rank == 0:
                folder.warn_of_what_is_left_out()
            folder.fill(shards)
        return self

    @cached_property
    def archive(self) -> TokenizerArchive:
        return TokenizerArchive(pretrained=read_folder(self.path))

    @cached_property
    def tokenizers(self) -> list[TokenizerIdentity]:
        return [TokenizerIdentity.of(self.original_tokenizer)] if self.original_tokenizer else []


def _is_foreign(folder: Path) -> bool:
    has_settings = any((folder / name).is_file() for name in (CONFIG, ADAPTER))
    return not find_checkpoint(folder) and bool(has_settings or find_iteration(folder))


def open_model(origin: str) -> Trained:
    """Opens a run, a checkpoint of ours or of Megatron-LM, or a Hugging Face folder or name."""
    name = expanduser(origin)
    if is_url(name) or not (is_hub_name(name) or _is_foreign(Path(name))):
        return Trained.at(origin)
    folder = locate("RUN", name, with_weights=True)
    described = Description(folder)
    residual = {"name": "block", "block_size": described.block_size, "like_sum": described.like_sum}
    length = described.settings.number("max_position_embeddings", default=LONGEST_CONTEXT)
    config = {
        "model": described.model_section(),
        "residual": residual if described.block_size else {"name": "prenorm"},
        "train": {"seq_len": min(length, LONGEST_CONTEXT)},
        "data": {"val_fraction": 0},
    }
    return Pretrained(folder, Manifest(Progress(), config, [], []))
