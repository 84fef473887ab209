"""Fills one rank's shards from a Hugging Face folder, a tensor at a time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.errors import require
from attnres_train.checkpoint.vocabulary import TABLES, fill_table
from attnres_train.data.identity import TokenizerIdentity
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer_files import VOCABULARIES, Files, files_in
from attnres_train.files.tensors import is_finite
from attnres_train.huggingface.description import Description
from attnres_train.huggingface.megatron.tensors import MegatronTensors
from attnres_train.huggingface.names import EMBEDDING, HEAD, entries
from attnres_train.huggingface.notes import unscaled_query
from attnres_train.huggingface.settings import as_overrides, block_size, unusual_options
from attnres_train.huggingface.stored import COPY_AGAIN, StoredTensors
from attnres_train.schema.config import Config

log = logging.getLogger(__name__)


class ModelFolder:
    """A folder whose config.json and tensors' shapes are those of the configured model."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._config = config
        self.description = described = Description(folder)
        self._stored = stored = (
            MegatronTensors(folder, config.model)
            if described.is_megatron
            else StoredTensors(folder, described.settings)
        )
        wanted = differences(described, config)
        is_tied = described.keys["tie_embeddings"]
        has_head = HEAD in stored or not is_tied
        if not has_head and not config.model.tie_embeddings:
            wanted["model.tie_embeddings"] = True
        elif has_head and config.model.tie_embeddings and not self._head_is_a_copy():
            wanted["model.tie_embeddings"] = False
        require(
            not wanted,
            f"checkpoint.init_from={folder} holds another model than the configured one. "
            f"{'Set' if config.model.source else 'Take its architecture with model=auto, or set'}: "
            f"{as_overrides(wanted)}",
        )
        stored_model = replace(config.model, vocab_size=described.keys["vocab_size"])
        expected = entries(stored_model, bool(described.block_size), has_head)
        self._entries = [entry for entry in expected if described.has_router_bias or not entry.is_router_bias]
        stored.check(self._entries)
        self._holders = {part: entry for entry in reversed(self._entries) for part in entry.parts}

    def warn_of_what_is_left_out(self) -> None:
        if self._stored.has_vision:
            log.warning("  that model's vision tower is left out: only its language model is read")
        if self._stored.has_predictors:
            log.warning("  that model's layers for multi-token prediction are left out")

    def fill(self, shards: Sequence[Shard]) -> None:
        """The shards are of weights and buffers that the folder has."""
        stored = self._stored
        scale = self._config.residual.logit_scale
        by_name: dict[str, list[Shard]] = {}
        for shard in shards:
            if shard.name.endswith("router_bias") and not self.description.has_router_bias:
                shard.values.zero_()
            else:
                by_name.setdefault(shard.name, []).append(shard)
        needed = {self._holders[name].name: self._holders[name] for name in by_name if name in self._holders}
        for entry in sorted(needed.values(), key=lambda entry: stored.file_of(entry.name)):
            values, notes = stored.read(entry.name)
            require(
                is_finite(values),
                f"{entry.name} in {stored.folder / stored.file_of(entry.name)} is not finite. {COPY_AGAIN}",
            )
            if entry.is_query:
                values = unscaled_query(entry.name, values, scale, notes)
            for name, part in entry.split(values).items():
                for shard in by_name.pop(name, []):
                    if name in TABLES:
                        fill_table(shard, part)
                    else:
                        shard.values.copy_(part[shard.box])
        require(not by_name, f"{stored.folder} has nothing for {min(by_name, default='')}. Start from another model.")

    def check_tokenizer(self, data: TokenizerIdentity, data_files: Files | None = None) -> None:
        folder = self._stored.folder
        ends = self.description.eos_ids
        if ends and data.eod_id not in ends:
            log.warning(f"  the data's documents end with id {data.eod_id}, and that model's with {ends[0]}")
        if not (files_in(folder, VOCABULARIES) and find_spec("transformers")):
            log.warning(f"  comparing the data's tokenizer needs the hf extra, and a file like {folder}/tokenizer.json")
            return
        data.require_continues(data_files or {}, load_tokenizer(str(folder)), self._config.model.vocab_size, folder)

    def _head_is_a_copy(self) -> bool:
        """That is how Kimi's convention stores a tied one."""
        stored = self._stored
        if HEAD not in stored or EMBEDDING not in stored:
            return True  # `check` will name what is missing
        return torch.equal(stored.read(HEAD)[0], stored.read(EMBEDDING)[0])


def differences(described: Description, config: Config) -> dict[str, Any]:
    """The keys that would make `config` the folder's model. PreNorm may become any scheme, and a vocabulary grow."""
    residual = config.residual
    wanted = {f"model.{key}": value for key, value in described.differences(config.model).items()}
    if config.model.vocab_size > described.keys["vocab_size"]:
        del wanted["model.vocab_size"]
    if described.block_size:
        if block_size(residual) != described.block_size:
            wanted |= {"residual.name": "block", "residual.block_size": described.block_size}
        if bool(residual.like_sum) != described.like_sum:
            wanted["residual.like_sum"] = described.like_sum
        wanted |= unusual_options(residual)
    if wanted:  # they may differ, but seldom by design
        wanted |= {f"model.{key}": value for key, value in described.other_rope(config.model).items()}
    return wanted
