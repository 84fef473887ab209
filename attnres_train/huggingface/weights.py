"""A trained model's tensors, read one at a time in the shapes of a Hugging Face folder."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint.storage import MODEL_KINDS, chunks_by_name, read_shards
from attnres_train.checkpoint.trained import Trained, reading
from attnres_train.files.tensors import is_finite
from attnres_train.huggingface.importer import ModelFolder
from attnres_train.huggingface.names import Entry, entries
from attnres_train.huggingface.opened import Pretrained
from attnres_train.huggingface.settings import block_size
from attnres_train.model.mtp.spec import is_predictors


class Weights:
    """Of a checkpoint from any layout, or of a Hugging Face folder."""

    def __init__(self, trained: Trained) -> None:
        self.trained = trained
        self._folder = ModelFolder(trained.path, trained.config) if isinstance(trained, Pretrained) else None
        if self._folder:
            self._folder.warn_of_what_is_left_out()
        chunks = (chunk for chunk in trained.manifest.chunks if chunk.name.startswith(MODEL_KINDS))
        self._chunks = chunks_by_name(chunk for chunk in chunks if not is_predictors(chunk.name))
        if extra := self._chunks.keys() - {name for entry in self.entries(True) for name in entry.parts}:
            raise InputError(
                f"{trained.path} holds {min(extra)}, which an export has no place for. Upgrade attnres-train."
            )

    def entries(self, with_head: bool) -> list[Entry]:
        config = self.trained.config
        return entries(config.model, bool(block_size(config.residual)), with_head)

    @cached_property
    def has_router_bias(self) -> bool:
        return any(self.read(entry, {}).any() for entry in self.entries(False) if entry.is_router_bias)

    def read(self, entry: Entry, factors: Mapping[str, float]) -> Tensor:
        """Returns it in float32. `factors` multiply its parts, by the last word of their names."""
        parts = [Shard(name, shape, (0,) * len(shape), torch.empty(shape)) for name, shape in entry.parts.items()]
        if self._folder:
            self._folder.fill(parts)
        else:
            chunks = [chunk for name in entry.parts for chunk in self._chunks.get(name, [])]
            with reading(self.trained.path):
                # One call a tensor lets go of the files' mapped pages, which would add up to the whole model.
                read_shards(self.trained.path, chunks, parts)
        for part in parts:
            if factor := factors.get(part.name.rpartition(".")[2]):
                part.values.mul_(factor)
        return entry.join([part.values for part in parts])

    def require_finite(self, values: Tensor, entry: Entry) -> None:
        """`values` are the entry's as they will be stored."""
        require(
            is_finite(values),
            f"{' or '.join(entry.parts)} in {self.trained.path} is not finite. Name an earlier checkpoint.",
        )
