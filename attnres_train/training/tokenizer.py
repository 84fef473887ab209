"""The tokenizer that a run's checkpoints carry: that of its data, with what its first weights brought."""

from contextlib import suppress
from dataclasses import replace

from attnres_train.data.corpus import Corpus
from attnres_train.data.tokenizer_files import Files, TokenizerArchive, read_files


def archive_for(corpus: Corpus, inherited: TokenizerArchive) -> TokenizerArchive:
    """Of several chat templates the newest counts: the last source's, and otherwise the inherited one."""
    files = [file for source in corpus.sources for file in source.files]
    with_chats = [file for file in reversed(files) if file.metadata and file.metadata.chat_template]
    stored = next(filter(None, (file.tokenizer_archive() for file in (*with_chats, *files))), None)
    if stored:
        return replace(
            inherited, tokenizer=stored.tokenizer, chat_template=stored.chat_template or inherited.chat_template
        )
    return replace(inherited, tokenizer=inherited.tokenizer or _files_by_name(corpus))


def _files_by_name(corpus: Corpus) -> Files:
    """Data of earlier releases only names its tokenizer. Each use compares these files with the data's hash."""
    if corpus.tokenizer and corpus.tokenizer.name != "bytes":
        with suppress(Exception):  # training needs no tokenizer, and the Hub's client has errors of its own
            return read_files(corpus.tokenizer.name, may_download=False)
    return {}
