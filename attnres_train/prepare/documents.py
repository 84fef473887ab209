"""From text, JSONL, Parquet and Arrow files to a stream of documents."""

import gzip
import io
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.chat import CHAT_KEYS
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer import Answers, Tokenizer
from attnres_train.files.text import as_text
from attnres_train.prepare.inputs import InputFile
from attnres_train.prepare.progress import Skipped
from attnres_train.prepare.records import TEXT_KEY, RecordFormat, has_answers
from attnres_train.prepare.splits import SPLIT_KEY, SplitLabels

# Not the `zstandard` package, whose reader takes a cut archive for a whole one.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A document is tokenized whole, which takes a Hugging Face tokenizer over 100 times its size in memory.
MAX_DOCUMENT_BYTES = 64 * 2**20

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSONL"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "Arrow"),
    ".parquet": "Parquet",
}
_COMPRESSED = (".gz", ".zst", ".zstd")
_BINARY_TEST_CHARACTERS = 8192
_CONVERT = "Convert the file to UTF-8, for example with `iconv -f cp1252 -t utf-8`."


class Document(NamedTuple):
    """One text, and where it came from."""

    utf8: bytes
    place: str  # the file, and the line or row
    is_whole_file: bool = False
    answers: Answers = ()


class BadRecordError(InputError):
    """One line or row is at fault, and the rest of its file can still be read."""


class DocumentReader:
    """Yields the documents of the input files in order, and counts its progress."""

    def __init__(
        self,
        files: Sequence[InputFile],
        text_key: str,
        skipped: Skipped,
        skip_bad_records: bool = False,
        tokenizer: Tokenizer | None = None,
        ignored_keys: Collection[str] = (),
        join_splits: bool = False,
    ) -> None:
        self._splits = None if join_splits else SplitLabels()
        self.format = RecordFormat(tokenizer or load_tokenizer("bytes"), text_key, ignored_keys)
        self._skip_bad_records = skip_bad_records
        self._files = files
        self._text_key = text_key
        self._skipped = skipped
        self._finished_bytes = 0
        self._open_file: io.BufferedReader | None = None
        self.files_read: Counter[str] = Counter()

    @property
    def bytes_read(self) -> int:
        """Counted as stored, before decompression, since that is the total known in advance."""
        stored = self._open_file
        return self._finished_bytes + (0 if stored is None or stored.closed else stored.tell())

    def __iter__(self) -> Iterator[Document]:
        for file in self._files:
            try:
                with file.path.open("rb") as self._open_file:
                    for document in self._read(file, self._open_file):
                        if document.utf8:
                            yield document
                        else:
                            self._skipped.add("empty document", document.place)
            except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
                raise InputError(
                    f"{file.path} is cut short or is no {file.path.suffix} archive ({error}). "
                    "Download or copy it again."
                ) from error
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{file.path} is not valid {error.encoding}, which its first bytes say that it is: {error.reason}. "
                    "Save it as UTF-8, or leave it out if it is no text."
                ) from error
            except OSError as error:
                raise InputError(f"cannot read {file.path}: {error.strerror or error}") from error
            self._finished_bytes += file.size

    def _read(self, file: InputFile, stored: io.BufferedReader) -> Iterator[Document]:
        path = file.path
        compressed = path.suffix.lower() in _COMPRESSED
        ending = (Path(path.stem) if compressed else path).suffix.lower()
        form = _FORMATS.get(ending, "text")
        if form in ("Parquet", "Arrow"):
            from attnres_train.prepare.tables import table_rows

            rows = table_rows(path, stored, form, partial(self._columns, path))
            yield from self._records(rows, self._record)
        else:
            # Bad UTF-8 becomes surrogates, so that `_document` can name its line.
            with as_text(_decompressed(path, stored), errors="surrogateescape") as text:
                if form == "JSONL":
                    yield from self._records(_lines(path, text), self._json_line)
                elif "\0" not in (start := text.read(_BINARY_TEST_CHARACTERS)):
                    whole = start + text.read(MAX_DOCUMENT_BYTES)
                    if ending in (".csv", ".tsv"):
                        _require_no_answers(path, start)
                    yield from self._records([(str(path), whole)], self._whole_text)
                elif file.named:
                    raise _binary(str(path))
                else:
                    # By ending, so that one unreadable .txt stands out among a thousand .pyc.
                    self._skipped.add(f"binary {path.suffix} file" if path.suffix else "binary file", path)
                    return
        self.files_read[form] += 1

    def _records(
        self, records: Iterable[tuple[str, Any]], parse: Callable[[str, Any], list[Document]]
    ) -> Iterator[Document]:
        for place, record in records:
            try:
                yield from parse(place, record)
            except BadRecordError as error:
                require(self._skip_bad_records, f"{error} Or leave out all such records with --skip-bad-records.")
                self._skipped.add("bad record", place)

    def _whole_text(self, place: str, text: str) -> list[Document]:
        if text.startswith("{"):
            try:
                first = json.loads(text.partition("\n")[0])
                is_jsonl = self._text_key in first or has_answers(first)
            except (ValueError, RecursionError):
                is_jsonl = False
            require(not is_jsonl, f"{place} holds JSONL, but is named like plain text. Rename it to end in .jsonl.")
        return [_document(text, place, is_whole_file=True)]

    def _json_line(self, place: str, line: str) -> list[Document]:
        if len(line) > MAX_DOCUMENT_BYTES:
            raise _too_large(place, "Write one JSON object a line, and split long texts.")
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _not_an_object(place, line, error) from error
        if not isinstance(record, dict):
            raise _not_an_object(place, line, None)
        return self._record(place, record)

    def _columns(self, path: Path, columns: dict[str, bool]) -> list[str]:
        """Chooses what to read of a table, from whether each column is nested. Plain text needs few."""
        names = [name for name in columns if name not in self.format.ignored_keys]
        is_text = self._text_key in columns and not columns[self._text_key]
        if is_text and (self._text_key not in (TEXT_KEY, *CHAT_KEYS) or not has_answers(names)):
            return [name for name in columns if name in (self._text_key, SPLIT_KEY)]
        require(self._text_key in names or has_answers(names), _missing_key(str(path), self._text_key, columns))
        return names

    def _record(self, place: str, record: dict[str, Any]) -> list[Document]:
        if self._splits:
            self._splits.check(place, record)
        try:
            answered = self.format.answered(record)
        except (ValueError, RecursionError) as error:
            raise BadRecordError(f"{place}: {error}. Repair or remove the record.") from None
        if answered:
            return [_document(text, place)._replace(answers=answers) for text, answers in answered]
        if self._text_key not in record:
            raise BadRecordError(_missing_key(place, self._text_key, record))
        value = record[self._text_key]
        if isinstance(value, str):
            return [_document(value, place)]
        shown = "null" if value is None else f"{value!r:.60}"
        raise BadRecordError(
            f"{place}: {self._text_key!r} is {shown}, not a string. Remove the record, or choose another --text-key."
        )


def _decompressed(path: Path, stored: io.BufferedReader) -> Any:
    if path.suffix.lower() not in _COMPRESSED:
        return stored
    if not stored.peek(1):
        raise EOFError("it has 0 bytes")
    return gzip.GzipFile(fileobj=stored) if path.suffix.lower() == ".gz" else zstd.ZstdFile(stored)


def _lines(path: Path, text: TextIO) -> Iterator[tuple[str, str]]:
    """Those that are not blank. Of one that is too long, only enough to show that."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_BYTES + 1), ""), start=1):
        is_too_long = len(line) > MAX_DOCUMENT_BYTES
        # Files joined with `cat` keep their byte-order marks.
        if content := line if is_too_long else line.removeprefix("\ufeff").rstrip():
            yield f"{path}, line {number}", content
        while is_too_long and line and not line.endswith("\n"):
            line = text.readline(MAX_DOCUMENT_BYTES)


def _require_no_answers(path: Path, start: str) -> None:
    header = [name.strip('" ') for name in re.split(r"[,;\t]", start.partition("\n")[0])]
    require(
        not has_answers(header),
        f"{path} is a table of prompts or chats, and would be read as one text. Convert it to JSONL or Parquet.",
    )


def _document(text: str, place: str, is_whole_file: bool = False) -> Document:
    try:
        utf8 = text.encode()
    except UnicodeEncodeError as error:
        if is_whole_file:
            place += ", line " + str(text.count("\n", 0, error.start) + 1)
        code = ord(text[error.start])
        if 0xDC80 <= code <= 0xDCFF:
            raise BadRecordError(f"{place}: the byte {code & 0xFF:#x} is not UTF-8. {_CONVERT}") from error
        raise BadRecordError(f"{place}: \\u{code:x} is half of a character. Repair or remove the line.") from error
    if len(utf8) > MAX_DOCUMENT_BYTES:
        advice = "A text file is one document: cut it up with `split -C 1M`." if is_whole_file else "Split it."
        raise _too_large(place, advice)
    return Document(utf8, place, is_whole_file)


def _too_large(place: str, advice: str) -> InputError:
    return BadRecordError(f"{place} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for one document. {advice}")


def _binary(place: str) -> InputError:
    return InputError(
        f"{place} is binary. Text must be UTF-8, or UTF-16 with a byte-order mark, "
        "without NULs. The names of other files must end in .gz, .zst, .parquet, .arrow or .feather."
    )


def _not_an_object(place: str, line: str, error: Exception | None) -> InputError:
    if "\0" in line:
        return BadRecordError(str(_binary(place)))
    detail = f" ({error.msg}: column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
    if line.startswith("[") or line == "{":
        program = "'.[]'" if line.startswith("[") else "."
        advice = f"JSONL has one object a line: convert the file with `jq -c {program}`."
    else:
        advice = "Repair or remove the line."
    return BadRecordError(f"{place} is not a JSON object{detail}: {line[:60]!r}. {advice}")


def _missing_key(place: str, text_key: str, keys: Iterable[str]) -> str:
    found = ", ".join(map(repr, keys)) or "none"
    return f"{place} has no key {text_key!r}. Keys found: {found:.500}. Choose one with --text-key."
