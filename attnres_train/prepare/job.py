"""The whole of `attnres prepare`, in order."""

from collections.abc import Sequence
from contextlib import closing

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.metadata import Metadata
from attnres_train.data.tokenizer import load_tokenizer
from attnres_train.prepare.documents import DocumentReader
from attnres_train.prepare.inputs import find_files
from attnres_train.prepare.progress import Skipped, progress_bar, summarize
from attnres_train.prepare.workers import encode_in_order
from attnres_train.prepare.writer import check_prefix, open_dataset


def prepare(inputs: Sequence[str], prefix: str, *, tokenizer_name: str, text_key: str, workers: int) -> Metadata:
    check_prefix(prefix)
    skipped = Skipped()
    files = find_files(inputs, prefix, skipped)
    tokenizer = load_tokenizer(tokenizer_name)
    reader = DocumentReader(files, text_key, skipped)

    with (
        open_dataset(prefix, tokenizer) as writer,
        closing(encode_in_order(reader, tokenizer, workers)) as batches,
        progress_bar(total_bytes=sum(file.size for file in files)) as progress,
    ):
        for batch in batches:
            writer.append(batch)
            progress.set_postfix_str(f"{writer.tokens:,} tokens", refresh=False)
            progress.update(reader.bytes_read - progress.n)
        if writer.documents == 0:
            problem = f"no documents in {', '.join(inputs)}. Give text, JSONL or Parquet files that hold text."
            raise InputError("\n".join([problem, *skipped.lines()]))
        metadata = writer.commit()

    summarize(prefix, metadata, reader.files_read, skipped, progress.format_dict["elapsed"])
    return metadata
