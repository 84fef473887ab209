"""Fills one rank's shards from a Hugging Face folder, a tensor at a time."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import ON_ALL_RANKS, require
from attnres_train.data.metadata import read_metadata
from attnres_train.data.paths import find_prefixes
from attnres_train.files.tensors import is_finite
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.names import EMBEDDING, HEAD, entries
from attnres_train.huggingface.notes import unscaled_query
from attnres_train.huggingface.settings import as_overrides
from attnres_train.huggingface.stored import COPY_AGAIN, StoredTensors
from attnres_train.huggingface.tokenizer import ids_in
from attnres_train.schema.config import Config

log = logging.getLogger(__name__)


class ModelFolder:
    """A folder whose config.json and tensors' shapes are those of the configured model."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._config = config
        self.description = Description(folder)
        self._stored = stored = StoredTensors(folder)
        wanted = self.description.differences(config)
        has_head = HEAD in stored or not self.description.ties_embeddings
        if not has_head and not config.model.tie_embeddings:
            wanted["model.tie_embeddings"] = True
        elif has_head and config.model.tie_embeddings and not self._head_is_a_copy():
            wanted["model.tie_embeddings"] = False
        require(
            not wanted,
            f"checkpoint.init_from={folder} holds another model than the configured one. "
            f"To start from it, set: {as_overrides(wanted)}",
        )
        self._entries = entries(config.model, bool(self.description.block_size), has_head)
        stored.check(self._entries)
        self._warn_of_another_tokenizer()

    def fill(self, shards: Sequence[Shard]) -> None:
        """The shards are of weights and buffers that the folder has."""
        stored = self._stored
        scale = self._config.residual.logit_scale
        by_name: dict[str, list[Shard]] = {}
        for shard in shards:
            by_name.setdefault(shard.name, []).append(shard)
        for entry in sorted(self._entries, key=lambda entry: stored.file_of(entry.name)):
            if by_name.keys().isdisjoint(entry.parts):
                continue
            values, notes = stored.read(entry.name)
            require(
                is_finite(values),
                f"{entry.name} in {stored.folder / stored.file_of(entry.name)} is not finite. {COPY_AGAIN}",
            )
            if entry.is_query:
                values = unscaled_query(entry.name, values, scale, notes)
            for name, part in entry.split(values).items():
                for shard in by_name.pop(name, []):
                    shard.values.copy_(part[shard.box])
        require(not by_name, f"{stored.folder} has nothing for {min(by_name, default='')}. Start from another model.")

    def _warn_of_another_tokenizer(self) -> None:
        """No error: a user may add ids, or end documents with another token. All data has one tokenizer."""
        prefixes = (prefix for entry in self._config.data.paths for prefix in find_prefixes("data.paths", entry))
        if data := next(filter(None, map(read_metadata, prefixes)), None):
            folder, ends = self._stored.folder, self.description.eos_ids
            differences = []
            if (ids := ids_in(folder)) not in (None, data.vocab_size):
                differences.append(f"it has {data.vocab_size} ids, not {ids}")
            if ends and data.eod_id not in ends:
                differences.append(f"it ends documents with {data.eod_id}, not {' or '.join(map(str, ends))}")
            if differences:
                log.warning(
                    f"  the data's tokenizer, {data.tokenizer}, is not that of {folder}: {' and '.join(differences)}. "
                    "Unless that is meant, prepare the data again with the model's tokenizer",
                    extra=ON_ALL_RANKS,
                )

    def _head_is_a_copy(self) -> bool:
        """That is how Kimi's convention stores a tied one."""
        stored = self._stored
        if HEAD not in stored or EMBEDDING not in stored:
            return True  # `check` will name what is missing
        return torch.equal(stored.read(HEAD)[0], stored.read(EMBEDDING)[0])
