"""A checkpoint as the commands that use a model see it: weights, configuration and tokenizer, and no optimizer.

Its run may go on meanwhile, saving checkpoints and deleting them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.checkpoint.folder import load, read_manifest
from attnres_train.checkpoint.places import FOLDER, MARKER, find_checkpoint
from attnres_train.checkpoint.storage import MANIFEST, DamagedCheckpointError, Manifest
from attnres_train.config.typed import build
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.files.remote import AnyPath, Remote, any_path
from attnres_train.pretrained.hub import KEPT
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe


@dataclass(frozen=True)
class Trained:
    """A checkpoint that `eval`, `generate` or `export` has opened."""

    path: AnyPath
    manifest: Manifest
    origin: str = ""  # as the user named it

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
        return next((each for each in folders if (each / MARKER).exists() and not self.manifest.averaged), None)

    @property
    def companions(self) -> Path:
        """The folder with the files of the open model that the run began from. There may be none."""
        own = Path(str(self.path)).absolute()
        return (own if self.manifest.averaged else self.run_dir or own.parent.parent) / KEPT

    @cached_property
    def tokenizers(self) -> list[TokenizerIdentity]:
        return self.manifest.tokenizers

    @cached_property
    def kept_tokenizer(self) -> Tokenizer | None:
        """That of the open model which the run began from."""
        folder = self.companions
        return (
            load_tokenizer(str(folder)) if (folder / "tokenizer.json").exists() and find_spec("transformers") else None
        )

    def load(self, shards: Sequence[Shard], control: Control) -> "Trained":
        """All ranks call this together. Rank 0 chooses now: each saw the run at another time when it started."""
        with control.together():
            newest = Trained.at(self.origin).path if control.rank == 0 else Path()
        path = control.from_rank(0, newest)
        with reading(path):
            manifest = read_manifest(path, control)
            load(path, manifest, shards, control)
        return Trained(path, manifest, self.origin)

    def tokenizer(self, choice: str | None) -> Tokenizer:
        """That of the training data, unless `choice` names another."""
        recorded = self.tokenizers
        size = self.config.model.vocab_size
        if (
            choice is None
            and (kept := self.kept_tokenizer)
            and not any(map(TokenizerIdentity.of(kept).difference, recorded))
        ):
            return kept
        if choice is None:
            require(
                recorded, f"The training data of {self.path} does not name its tokenizer. Give one with --tokenizer."
            )
            present = (each.name for each in recorded if not each.name.startswith("/") or Path(each.name).exists())
            choice = next(present, "")
            require(
                choice,
                f"The training data of {self.path} was made with {recorded[0].name}, which is gone. "
                "Give --tokenizer a copy.",
            )
        tokenizer = load_tokenizer(choice, by_class=bool(recorded) and not recorded[0].fingerprint)
        for identity in recorded:
            difference = TokenizerIdentity.of(tokenizer).difference(identity)
            require(
                not difference,
                f"The tokenizer {choice} is not the one that {self.path} was trained with: {difference}. "
                f"Give --tokenizer a copy of {identity.name} as it was then.",
            )
        require(
            tokenizer.vocab_size <= size,
            f"The tokenizer {choice} has {tokenizer.vocab_size} ids, the model {size}. Give another --tokenizer.",
        )
        return tokenizer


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
