"""Reads the rows of Parquet and Arrow files as the records that JSONL would hold."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.ipc
import pyarrow.parquet

from attnres_parallel.runtime.errors import InputError

_PARQUET_BATCH_ROWS = 128


def table_rows(
    path: Path, stored: io.BufferedReader, form: str, choose_columns: Callable[[dict[str, bool]], list[str]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row with its place. `choose_columns` is told of each column whether it is nested."""
    try:
        if form == "Parquet":
            # The defaults would load a whole row group, which may be the whole file.
            table = pyarrow.parquet.ParquetFile(
                stored, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            columns = choose_columns(_nesting(table.schema_arrow))
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
        elif stored.peek(6).startswith(b"ARROW1"):  # Feather, which is Arrow's format for files
            file = pyarrow.ipc.open_file(stored)
            columns = choose_columns(_nesting(file.schema))
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stored)
            columns = choose_columns(_nesting(batches.schema))
        rows = (row for batch in batches for row in _rows(batch.select(columns)))
        for number, row in enumerate(rows, start=1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is cut short or is not {form} ({error}). Download or copy it again.") from error


def _nesting(schema: Any) -> dict[str, bool]:
    return {field.name: pyarrow.types.is_nested(field.type) for field in schema}


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    converters = {field.name: _converter(field.type) for field in batch.schema}
    for row in batch.to_pylist():
        yield {name: None if value is None else converters[name](value) for name, value in row.items()}


def _converter(kind: Any) -> Callable[[Any], Any]:
    """A table gives each object the keys of all the others in its column, as nulls. The result takes them out."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda values: {key: fields[key](value) for key, value in values.items() if value is not None}
    if pyarrow.types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: {key: None if value is None else convert(value) for key, value in pairs}
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        convert = _converter(kind.value_type)
        return lambda values: [None if value is None else convert(value) for value in values]
    return lambda value: value
