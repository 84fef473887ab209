"""The whole of `attnres prepare`, in order."""

import sys
from collections.abc import Sequence
from contextlib import closing

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.metadata import Metadata
from attnres_train.data.tokenizer import LostText
from attnres_train.prepare.documents import Document, DocumentReader
from attnres_train.prepare.inputs import find_files
from attnres_train.prepare.progress import Skipped, progress_bar, summarize
from attnres_train.prepare.workers import encode_in_order
from attnres_train.prepare.writer import check_prefix, open_dataset


def prepare(
    inputs: Sequence[str],
    prefix: str,
    *,
    tokenizer_name: str,
    text_key: str,
    workers: int,
    skip_bad_records: bool = False,
    allow_lost_text: bool = False,
    ignored_keys: Sequence[str] = (),
    join_splits: bool = False,
) -> Metadata:
    check_prefix(prefix)
    skipped = Skipped()
    files = find_files(inputs, prefix, skipped, join_splits)
    tokenizer = load_tokenizer(tokenizer_name)
    reader = DocumentReader(files, text_key, skipped, skip_bad_records, tokenizer, ignored_keys, join_splits)

    with (
        open_dataset(prefix, tokenizer) as writer,
        closing(encode_in_order(reader, tokenizer, workers)) as batches,
        progress_bar(total_bytes=sum(file.size for file in files)) as progress,
    ):
        for documents, batch in batches:
            for lost in batch.lost:
                place = _place_of(lost, documents[lost.document])
                require(
                    allow_lost_text,
                    f"{place}: the tokenizer has no token for {lost.text!r:.40} (U+{ord(lost.text[0]):04X}). Choose "
                    "another --tokenizer, or accept the loss with --allow-lost-text.",
                )
                skipped.add("document", place, verb="lost text in")
            writer.append(batch, [bool(document.answers) for document in documents])
            progress.set_postfix_str(f"{writer.tokens:,} tokens", refresh=False)
            progress.update(reader.bytes_read - progress.n)
        if writer.documents == 0:
            problem = f"no documents in {', '.join(inputs)}. Give text, JSONL or Parquet files that hold text."
            raise InputError("\n".join([problem, *skipped.lines()]))
        metadata = writer.commit(reader.format.template.source if reader.format.has_written_chats else None)

    summarize(prefix, metadata, reader.files_read, skipped, progress.format_dict["elapsed"])
    if metadata.mask_checksum:
        print(f"only the answers are scored: {writer.scored_tokens:,} tokens, marked in {prefix}.mask", file=sys.stderr)
    if unused := sorted(reader.format.unused_keys):
        print(f"not trained on, as they only label or repeat a record: {', '.join(unused)}", file=sys.stderr)
    if tokenizer.alters_text:
        print(
            "note: this tokenizer normalises letters or white space, so its tokens do not spell the text exactly",
            file=sys.stderr,
        )
    return metadata


def _place_of(lost: LostText, document: Document) -> str:
    if not document.is_whole_file:
        return document.place
    line = document.utf8.decode().count("\n", 0, lost.position) + 1
    return f"{document.place}, line {line}"
