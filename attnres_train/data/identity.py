"""Whether two sets of tokens come from one tokenizer."""

import logging
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from attnres_parallel.runtime.errors import ON_ALL_RANKS, InputError, require
from attnres_train.data.load_tokenizer import load_tokenizer, tokenizer_from
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import Files

log = logging.getLogger(__name__)


class TokenizerIdentity(NamedTuple):
    """What data and checkpoints record of their tokenizer."""

    name: str
    vocab_size: int
    eod_id: int
    fingerprint: str  # empty in data that release 0.1 prepared

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenizerIdentity":
        return cls(tokenizer.name, tokenizer.vocab_size, tokenizer.eod_id, tokenizer.fingerprint)

    def difference(self, other: "TokenizerIdentity") -> str:
        """Empty for one tokenizer, which can be reached under several names."""
        if self == other:
            return ""
        if self.vocab_size != other.vocab_size:
            return f"one has {self.vocab_size} ids, and the other {other.vocab_size}"
        if self.eod_id != other.eod_id:
            return f"one ends documents with {self.eod_id}, and the other with {other.eod_id}"
        ours, theirs = (identity.fingerprint or _recovered(identity.name) for identity in (self, other))
        if not (ours and theirs) or ours == theirs:
            return ""
        if ours.partition("-")[0] != theirs.partition("-")[0]:
            return "their ids stand for different text"
        if self.fingerprint and other.fingerprint:
            return "they cut text by different rules"
        log.warning(
            f"warning: {self.name} and {other.name} have one vocabulary, but cut text by different rules. Release 0.1 "
            "took them from the tokenizer's class, and not from its tokenizer.json. Best prepare all data again.",
            extra=ON_ALL_RANKS,
        )
        return ""

    def require_continues(self, files: Files, model: Tokenizer, rows: int, origin: object) -> None:
        """Data for a trained model may end its documents with another token, and may have more tokens.

        `files` are those of the data's tokenizer, if it has them, and `rows` is the size of the model's vocabulary.
        """
        if not (difference := self.difference(TokenizerIdentity.of(model)._replace(eod_id=self.eod_id))):
            return
        has_more = False
        with suppress(InputError):
            loaded = tokenizer_from(files, self.name) if files else load_tokenizer(self.name)
            has_more = not self.difference(TokenizerIdentity.of(loaded)) and loaded.extends(model)
        require(
            has_more,
            f"The data was prepared with the tokenizer {self.name}, which is not that of {origin}: {difference}. "
            "Prepare it again with that model's --tokenizer, or set data.allow_changes=true if this is meant.",
        )
        require(
            self.vocab_size <= rows,
            f"The data's tokenizer has more tokens than {origin}. Set model.vocab_size to at least {self.vocab_size}.",
        )


@cache
def _recovered(name: str) -> str:
    with suppress(InputError):
        return load_tokenizer(name, by_class=True).fingerprint
    log.warning(f"warning: the tokenizer {name} cannot be loaded, so only its size is compared.", extra=ON_ALL_RANKS)
    return ""
