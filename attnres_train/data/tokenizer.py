"""The two tokenizers: UTF-8 bytes, and Hugging Face's."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnres_parallel.runtime.errors import ON_ALL_RANKS
from attnres_train.data.tokenizer_files import Files, Templates

if TYPE_CHECKING:
    import tokenizers

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


# Two tokenizers' rules count as the same if they cut this text alike.
_PROBE = " Ab  Éé ﬁ e\u0301's 2026.5\t残差 🙂,!\r\n\n x_y-z CamelCase  "
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
# Byte-level BPE spells the unprintable bytes, in order, from U+0100 on.
BYTE_SPELLINGS = [chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]
BYTES_EOD = "<|endoftext|>"
# Its name in an export, where trainers append it as text. Real text has the other name, which must stay bytes.
EXPORTED_BYTES_EOD = "<|end_of_bytes|>"
_RESERVED = re.compile(r"[<\[].*(reserved|unused|special_|control_|place.?holder).*[>\]]", re.IGNORECASE)

log = logging.getLogger(__name__)
Answers = tuple[tuple[int, int], ...]  # the spans of a document's characters that are scored; none means all


class LostText(NamedTuple):
    """The first text of a document that no token stands for."""

    document: int
    position: int
    text: str


class TokenBatch(NamedTuple):
    """Some tokenized documents."""

    ids: NDArray[np.integer]  # the documents end to end, each closed by the end-of-document id
    lengths: NDArray[np.int32]
    text_bytes: int
    lost: Sequence[LostText] = ()
    is_scored: NDArray[np.bool_] | None = None  # of each id, unless all are


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into ids and back, the same way in every command."""

    name: str
    vocab_size: int
    eod_id: int
    # None for bytes. Workers get only this Rust object, and so never spend seconds importing transformers.
    backend: "tokenizers.Tokenizer | None" = None
    split_special_tokens: bool = False  # a setting of the backend that pickling loses
    files: Files = field(default_factory=dict, repr=False)  # that it was built from
    special_tokens: Mapping[str, Any] = field(default_factory=dict)  # by their roles, such as `bos_token`
    chat_template: Templates = None
    start_ids: tuple[int, ...] = ()  # what transformers puts ahead of a prompt; `encode` adds none
    end_ids: tuple[int, ...] = ()  # where a model stops generating, besides at the end of a document
    _announced: set[str] = field(default_factory=set, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps only what a worker needs to encode."""
        return Tokenizer, (self.name, self.vocab_size, self.eod_id, self.backend, self.split_special_tokens)

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<i4")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what each id means, a dash, and a hash of the rules that choose the ids."""
        parts = [sorted(self._meanings.items()), self._rules]
        return "-".join(hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for part in parts)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        if self.backend is None:
            return dict(zip([*BYTE_SPELLINGS, BYTES_EOD], range(257), strict=True))
        return dict(self.backend.get_vocab())

    @cached_property
    def _meanings(self) -> dict[str, int]:
        """The vocabulary, in which an export's bytes are the same as `bytes`."""
        return {BYTES_EOD if token == EXPORTED_BYTES_EOD else token: i for token, i in self.vocabulary.items()}

    @cached_property
    def _rules(self) -> tuple[list[str], list[Any]]:
        """How it splits a text, and the merges or scores that then choose the tokens."""
        if self.backend is None:
            return ["".join(BYTE_SPELLINGS[byte] for byte in _PROBE.encode())], []
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in self._model.get("merges", [])]
        return self._pieces(_PROBE), self._model["vocab"] if self._model["type"] == "Unigram" else merges

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it is the other one, perhaps with more tokens, or with names for the ids that were reserved."""
        changed = (token for token, number in other._meanings.items() if self._meanings.get(token) != number)
        (pieces, merges), (other_pieces, other_merges) = self._rules, other._rules
        has_same_rules = pieces == other_pieces and merges[: len(other_merges)] == other_merges
        return has_same_rules and all(map(_RESERVED.fullmatch, changed))

    @property
    def alters_text(self) -> bool:
        """Whether its rules fold letters or drop white space, before any token is chosen."""
        if self.backend is None:
            return False
        text = "".join(self._pieces(_PROBE))
        as_bytes = "".join(BYTE_SPELLINGS[byte] for byte in _PROBE.encode())
        return not text.endswith(as_bytes) and not text.replace("▁", " ").endswith(_PROBE)

    def encode(self, documents: Sequence[bytes], answers: Sequence[Answers] = ()) -> TokenBatch:
        lost = []
        if self.backend is None:
            ids = np.frombuffer(b"".join(documents), np.uint8).astype(self.dtype)
            lengths = np.array([len(document) for document in documents], np.int32)
        else:
            self.backend.encode_special_tokens = self.split_special_tokens
            texts = [document.decode() for document in documents]
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
            arrays = [np.array(encoding.ids, self.dtype) for encoding in encodings]
            for number, (text, token_ids) in enumerate(zip(texts, arrays, strict=True)):
                if span := self._first_loss(text, token_ids):
                    lost.append(LostText(number, span.start, text[span]))
            ids = np.concatenate(arrays)
            lengths = np.array(list(map(len, arrays)), np.int32)
        ids = np.insert(ids, np.cumsum(lengths), self.eod_id)
        masks = list(map(self._mask, documents, answers, lengths)) if any(answers) else None
        return TokenBatch(ids, lengths + 1, sum(map(len, documents)), lost, np.concatenate(masks) if masks else None)

    def _mask(self, document: bytes, answers: Answers, tokens: int) -> NDArray[np.bool_]:
        """A token is scored if it holds any of an answer, and the document's end if an answer leads up to it."""
        if not answers:
            return np.ones(tokens + 1, bool)
        text = document.decode()
        if self.backend is None:
            starts = np.cumsum(np.frombuffer(document, np.uint8) & 0xC0 != 0x80) - 1
            stops = starts + 1
        else:
            self.backend.post_processor = None  # which may trim the spaces off the offsets
            starts, stops = np.array(self.backend.encode(text, add_special_tokens=False).offsets).reshape(-1, 2).T
        is_scored = np.any([(starts < stop) & (stops > start) for start, stop in answers], axis=0)
        return np.append(is_scored, answers[-1][1] == len(text))

    def ids_of(self, text: str) -> list[int]:
        """As in a prepared document, but left open."""
        batch = self.encode([text.encode()])
        for lost in batch.lost:
            if lost.text not in self._announced:
                self._announced.add(lost.text)
                log.warning(
                    f"warning: the tokenizer has no token for {lost.text!r:.40}, so the model cannot see it.",
                    extra=ON_ALL_RANKS,
                )
        return batch.ids[:-1].tolist()

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Bytes that make no character become U+FFFD."""
        if self.backend is None:
            return bytes(token for token in ids if token != self.eod_id).decode(errors="replace")
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def text_bytes(self, previous: NDArray[np.integer], ids: NDArray[np.integer]) -> float:
        """The UTF-8 size of the text that these ids stand for, given the id before each. NaN if one is unknown."""
        starts = np.count_nonzero((previous == self.eod_id) & (ids != self.eod_id))
        return float(self._byte_lengths[ids].sum() - starts * self._added_bytes)

    @cached_property
    def _byte_lengths(self) -> NDArray[np.float64]:
        """Of each id in running text. The end of a document stands for no text."""
        lengths = np.ones(self.vocab_size)
        if self.backend:
            for token, number in self.backend.get_vocab().items():
                alone = self.decode([number])
                if REPLACEMENT in alone and REPLACEMENT not in token:  # part of a character
                    # SentencePiece names such a byte. Byte-level BPE spells each byte with one letter.
                    lengths[number] = 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else len(token)
                else:  # a text's first token may lose its space, so the second is measured
                    lengths[number] = len(self.decode([number, number]).encode()) - len(alone.encode())
            for number, added in self.backend.get_added_tokens_decoder().items():
                lengths[number] = len(added.content.encode())
        if self._unknown_id is not None:
            lengths[self._unknown_id] = np.nan
        lengths[self.eod_id] = 0
        return lengths

    @cached_property
    def _added_bytes(self) -> float:
        """Many tokenizers put a space ahead of a document."""
        text = self.decode([int(np.argmax(self._byte_lengths == 1))]).strip() or "a"
        size = self._byte_lengths[self.encode([text.encode()]).ids].sum() - len(text.encode())
        return float(size == 1)

    @cached_property
    def _model(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())["model"] if self.backend else {}

    @cached_property
    def _unknown_id(self) -> int | None:
        token = self._model.get("unk_token")
        return self.backend.token_to_id(token) if self.backend and token else self._model.get("unk_id")

    @cached_property
    def _is_dropped(self) -> Callable[[str], bool] | None:
        """Of a character. BPE without an unknown token just leaves out what it lacks."""
        if self.backend is None or self._model["type"] != "BPE" or self._unknown_id is not None:
            return None
        model = self.backend.model

        def covers(piece: str) -> bool:
            return max((token.offsets[1] for token in model.tokenize(piece)), default=0) == len(piece.encode())

        return cache(lambda character: not all(map(covers, self._pieces(character))))

    def _pieces(self, text: str) -> list[str]:
        """What the rules make of a text, ahead of the vocabulary."""
        assert self.backend
        text = self.backend.normalizer.normalize_str(text) if self.backend.normalizer else text
        splitter = self.backend.pre_tokenizer
        return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def _first_loss(self, text: str, ids: NDArray[np.integer]) -> slice | None:
        assert self.backend
        if self._is_dropped and any(map(self._is_dropped, set(text))):
            for added in self.backend.get_added_tokens_decoder().values():  # their letters need no tokens
                text = text.replace(added.content, "\0" * len(added.content))
            dropped = [text.index(missing) for missing in set(text) - {"\0"} if self._is_dropped(missing)]
            return slice(min(dropped), min(dropped) + 1) if dropped else None
        if self._unknown_id is not None and self._unknown_id in ids:
            spelled = self.backend.get_added_tokens_decoder().get(self._unknown_id)
            encoding = self.backend.encode(text, add_special_tokens=False)
            for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
                if token == self._unknown_id and text[start:stop].strip() != getattr(spelled, "content", None):
                    return slice(start, stop)
        return None
