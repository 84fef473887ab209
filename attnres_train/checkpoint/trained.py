"""A checkpoint as the commands that use a model see it: weights, configuration and tokenizer, and no optimizer.

Its run may go on meanwhile, saving checkpoints and deleting them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.checkpoint.folder import load, read_manifest
from attnres_train.checkpoint.places import find_checkpoint
from attnres_train.checkpoint.storage import MANIFEST, DamagedCheckpointError, Manifest, read_archive
from attnres_train.config.typed import build
from attnres_train.data.chat_template import ChatTemplate
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.load_tokenizer import load_tokenizer, tokenizer_from
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import (
    CONFIG,
    DEFINITION,
    KEPT,
    VOCABULARIES,
    TokenizerArchive,
    end_ids_in,
    json_in,
    matching,
    read_folder,
    templates_in,
)
from attnres_train.files.last_checkpoint import FOLDER, has_saved
from attnres_train.files.remote import AnyPath, Remote, any_path
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe


@dataclass(frozen=True)
class Trained:
    """A checkpoint that `eval`, `generate` or `export` has opened."""

    path: AnyPath
    manifest: Manifest
    origin: str = ""  # as the user named it
    unsaved_archive: TokenizerArchive | None = None  # for a checkpoint that a run is still to write

    @classmethod
    def at(cls, origin: str) -> "Trained":
        """`origin` is a checkpoint, or a run whose newest one is meant."""
        folder = any_path(expanduser(origin))
        require(
            isinstance(folder, Remote) or folder.is_dir(),
            f"{origin} is no folder. Give a run.dir, or one of its checkpoints.",
        )
        path = find_checkpoint(folder)
        if path is None:
            raise InputError(
                f"{origin} holds no checkpoint. Give a run.dir that has saved one, or one of its checkpoints."
            )
        return cls(path, Manifest.read(path), origin)

    @cached_property
    def config(self) -> Config:
        """The keys at its step, without what only training uses."""
        config = self.recipe.at(self.manifest.progress.step).config.on_torch()
        return replace(config, model=replace(config.model, mtp_layers=0))

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(build(Config, self.manifest.config))

    @property
    def run_dir(self) -> Path | None:
        """Of the run that saved it, if that is at hand."""
        if self.manifest.config.get("checkpoint", {}).get("dir"):
            folders = [Path(expanduser(self.origin)), Path(self.manifest.config["run"]["dir"])]
        else:
            folders = [Path(str(self.path)).absolute().parent.parent] if self.path.parent.name == FOLDER else []
        return next((folder for folder in folders if has_saved(folder) and not self.manifest.averaged), None)

    @cached_property
    def archive(self) -> TokenizerArchive:
        if self.unsaved_archive:
            return self.unsaved_archive
        if self.manifest.tokenizer_crc32 is not None:
            return read_archive(self.path, self.manifest.tokenizer_crc32)
        # Format version 1 left an open model's files in the run's folder, which the checkpoint may have left.
        absolute = Path(str(self.path)).absolute()
        folders = [(absolute if self.manifest.averaged else self.run_dir or absolute.parent.parent) / KEPT]
        if origin := self.manifest.config.get("checkpoint", {}).get("init_from"):
            folders += [Path(self.manifest.config["run"]["dir"], KEPT), Path(origin)]
        found = next((folder for folder in folders if (folder / CONFIG).is_file()), None)
        return TokenizerArchive(pretrained=read_folder(found) if found else {})

    @property
    def context_length(self) -> int:
        """The longest sequences that these weights are known to have been trained on."""
        step = self.manifest.progress.step
        lengths = [
            step_range.config.train.seq_len
            for step_range in self.recipe.step_ranges
            if step_range.first <= max(step, 1)
        ]
        stated = json_in(self.archive.pretrained, CONFIG).get("max_position_embeddings") or 0
        return int(max(*lengths, stated, self.archive.context_length))

    @cached_property
    def tokenizers(self) -> list[TokenizerIdentity]:
        return self.manifest.tokenizers

    @cached_property
    def original_tokenizer(self) -> Tokenizer | None:
        """That of the open model which the weights began from."""
        files = self.archive.pretrained
        if not (matching(files, VOCABULARIES) and find_spec("transformers")):
            return None
        with suppress(InputError):  # a run may have gone on with another tokenizer, since this one was of no use
            return tokenizer_from(files, f"of the model that {self.path} began from")
        return None

    def load(self, shards: Sequence[Shard], control: Control) -> "Trained":
        """All ranks call this together. Rank 0 chooses now: each saw the run at another time when it started."""
        with control.error_guard():
            newest = Trained.at(self.origin).path if control.rank == 0 else Path()
        path = control.from_rank(0, newest)
        with reading(path):
            manifest = read_manifest(path, control)
            load(path, manifest, shards, control)
        return Trained(path, manifest, self.origin)

    def tokenizer(self, choice: str | None) -> Tokenizer:
        """Returns that of the training data, unless `choice` names a copy, with the model's template and stops."""
        with reading(self.path):
            archive = self.archive
        tokenizer = (None if choice is not None else self._stored_tokenizer()) or self._named_tokenizer(choice)
        size = self.config.model.vocab_size
        require(
            tokenizer.vocab_size <= size,
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, the model {size}. "
            "Give another --tokenizer.",
        )
        # Data of release 0.2 did not record its template, which was its tokenizer's.
        files = [metadata for source in self.manifest.data for metadata in source["metadata"] if metadata]
        had_masks = any(file.get("mask_checksum") and not file.get("tokenizer_checksum") for file in files)
        trained_template = archive.chat_template or (tokenizer.chat_template if had_masks else None)
        original = self.original_tokenizer
        inherits = self.inherits_settings(tokenizer)
        inherited_template = templates_in(archive.pretrained) if inherits else None
        tokenizer = replace(
            tokenizer,
            special_tokens={**(original.special_tokens if original and inherits else {}), **tokenizer.special_tokens},
            chat_template=trained_template or inherited_template or tokenizer.chat_template,
            start_ids=original.start_ids if original and inherits else (),  # `prepare` adds none
        )
        ends = ChatTemplate(tokenizer).closing_ids() if trained_template else []
        ends += end_ids_in(archive.pretrained) if inherits else []
        return replace(tokenizer, end_ids=tuple(dict.fromkeys(ends)))

    def inherits_settings(self, tokenizer: Tokenizer) -> bool:
        """Whether the ids in the settings of the open model that it began from mean the same to this tokenizer."""
        original = self.original_tokenizer
        return tokenizer.extends(original) if original else not matching(self.archive.pretrained, VOCABULARIES)

    def _stored_tokenizer(self) -> Tokenizer | None:
        if (files := self.archive.tokenizer) and self.tokenizers:
            with suppress(InputError):  # old data may name a folder whose files had changed when the run read them
                return self._matching(partial(tokenizer_from, files, self.tokenizers[0].name))
        original = self.original_tokenizer
        return original if original and not self._difference(original) else None

    def _named_tokenizer(self, choice: str | None) -> Tokenizer:
        recorded = self.tokenizers
        if choice is None:
            require(
                recorded, f"The training data of {self.path} does not name its tokenizer. Give one with --tokenizer."
            )
            present = (
                identity.name
                for identity in recorded
                if not identity.name.startswith("/") or Path(identity.name).exists()
            )
            choice = next(present, "")
            require(
                choice,
                f"The training data of {self.path} was made with {recorded[0].name}, which is gone. "
                "Give --tokenizer a copy.",
            )
        return self._matching(partial(load_tokenizer, choice))

    def _matching(self, load_by_class: Callable[[bool], Tokenizer]) -> Tokenizer:
        """Release 0.1 took the rules of the tokenizer's class, and so did 0.2 where there was no tokenizer.json."""
        recorded = self.tokenizers
        tokenizer = load_by_class(bool(recorded) and not recorded[0].fingerprint)
        if self._difference(tokenizer) and tokenizer.files and DEFINITION not in tokenizer.files:
            with suppress(InputError):
                tokenizer = load_by_class(True)
        if difference := self._difference(tokenizer):
            raise InputError(
                f"The tokenizer {tokenizer.name} is not the one that {self.path} was trained with: {difference}. "
                f"Give --tokenizer a copy of {recorded[0].name} as it was then."
            )
        return tokenizer

    def _difference(self, tokenizer: Tokenizer) -> str:
        return next(filter(None, map(TokenizerIdentity.of(tokenizer).difference, self.tokenizers)), "")


@contextmanager
def reading(checkpoint: AnyPath) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError as error:
        if (checkpoint / MANIFEST).exists():
            raise InputError(f"{error}. Restore it from a copy, or name an earlier checkpoint.") from None
        raise RunError(
            f"{checkpoint} was deleted while it was being read, as a training run does beyond checkpoint.keep. "
            "Try again, or name a copy of a checkpoint."
        ) from None
