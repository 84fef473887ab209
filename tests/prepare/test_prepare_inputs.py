"""The files that `attnres prepare` finds, reads, skips and refuses."""

import codecs
import gzip
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.prepare.documents import MAX_DOCUMENT_BYTES, DocumentReader, zstd
from attnres_train.prepare.inputs import find_files
from attnres_train.prepare.progress import Skipped
from preparing import TEXTS, jsonl, run, save, stored_ids

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]

TEXT = "naïve 残差 🙂\n\nsecond line\n"
JSONL = jsonl(TEXTS).encode()


def parquet(values, key="text", column_type=None):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({key: pyarrow.array(values, column_type)}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def read(*inputs, skipped=None):
    skipped = skipped or Skipped()
    reader = DocumentReader(find_files(inputs, "out", skipped), "text", skipped)
    return [document.utf8.decode() for document in reader]


ENCODINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress), (".ZST", zstd.compress)])
def test_encodings_and_compression_do_not_change_the_text(encode, ending, pack):
    assert read(save(f"a.py{ending}", pack(encode(TEXT)))) == [TEXT]
    assert read(save(f"a.jsonl{ending}", pack(encode(jsonl(TEXTS))))) == TEXTS


FORMS = {
    "A.JSONL": JSONL,
    "a.json": JSONL,
    "a.ndjson": JSONL,
    "[1] no final newline.jsonl": JSONL.rstrip(),
    "blank lines.jsonl": b"\n" + JSONL.replace(b"\n", b"\n \t\n\n"),
    "joined.jsonl": b"".join(jsonl([text]).encode("utf-8-sig") for text in TEXTS),
    "members.jsonl.gz": gzip.compress(JSONL[:20]) + gzip.compress(JSONL[20:]),
    "frames.jsonl.zstd": zstd.compress(JSONL[:20]) + zstd.compress(JSONL[20:]),
    "a.parquet": parquet(TEXTS),
    "LARGE.PARQUET": parquet(TEXTS, column_type=pyarrow.large_string()),
    "dictionary.parquet": parquet(TEXTS, column_type=pyarrow.dictionary(pyarrow.int8(), pyarrow.string())),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_records(name):
    assert read(save(name, FORMS[name])) == TEXTS


BAD_FILES = {
    "broken.jsonl": (JSONL + b'\n{"text": "cu', r", line 5 is not a JSON object .*column 10.*Repair"),
    "array.json": (b'[{"text": "a"}]', r", line 1 is not a JSON object.*jq -c '\.\[\]'"),
    "indented.json": (b'{\n "text": "a"\n}', r", line 1 is not a JSON object.*jq -c \."),
    "deep.jsonl": (b"[" * 100_000, ", line 1 is not a JSON object"),
    "key.jsonl": (JSONL + b'{"id": 1, "body": "a"}', ", line 4 has no key 'text'.*'id', 'body'.*--text-key"),
    "null.jsonl": (jsonl(["a", None]), ", line 2: 'text' is null, not a string"),
    "list.jsonl": (jsonl([["a"]]), r", line 1: 'text' is \['a'\], not a string"),
    "surrogate.jsonl": (rb'{"text": "\ud83d"}', r", line 1: \\ud83d is half of a character"),
    "latin.jsonl": (JSONL + b'{"text": "caf\xe9"}', ", line 4: the byte 0xe9 is not UTF-8.*iconv"),
    "latin.txt": (b"a\nb\ncaf\xe9\n", ", line 3: the byte 0xe9 is not UTF-8.*iconv"),
    "cut utf-16.txt": (TEXT.encode("utf-16")[:-1], " is not valid utf-16"),
    "unmarked utf-16.txt": (TEXT.encode("utf-16-le"), " is binary.*byte-order mark"),
    "gzip.jsonl": (gzip.compress(JSONL, mtime=0), r", line 1 is binary.*\.gz"),
    "records.txt": (JSONL, r" holds JSONL.*Rename"),
    "cut.jsonl.gz": (gzip.compress(JSONL)[:-4], " is cut short"),
    "cut.jsonl.zst": (zstd.compress(JSONL)[:-4], " is cut short"),
    "empty.txt.gz": (b"", " is cut short"),
    "plain.txt.gz": (b"plain", r" is cut short or is no \.gz archive"),
    "plain.txt.zst": (b"plain text", r" is cut short or is no \.zst archive"),
    "answers.csv": (b"prompt;completion\na;b\n", " is a table of prompts or chats"),
    "cut.parquet": (parquet(TEXTS)[:-4], " is cut short or is not Parquet"),
    "key.parquet": (parquet(TEXTS, key="body"), " has no key 'text'. Keys found: 'body'"),
    "null.parquet": (parquet(["a", "b", None]), ", row 3: 'text' is null"),
    "number.parquet": (parquet([5]), ", row 1: 'text' is 5, not a string"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_errors_name_the_file_and_the_place(name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=f"^{name}{message}"):
        read(save(name, content))


@pytest.mark.parametrize("name", ["huge.txt", "huge.jsonl"])
def test_a_huge_document_is_refused_without_being_read(name):
    os.truncate(save(name, "a" * 10_000), 1000 * MAX_DOCUMENT_BYTES)  # sparse
    with pytest.raises(InputError, match=f"{name}.* is over the limit of 64 MiB"):
        read(name)


def test_inputs_keep_their_order_and_are_sorted_within():
    for name in ("z.txt", "d/b.txt", "d/a/deep/c.txt", "d/a.md", "d/c.txt"):
        save(name, name)
    in_folder = ["d/a/deep/c.txt", "d/a.md", "d/b.txt", "d/c.txt"]
    skipped = Skipped()
    assert read("z.txt", "d", skipped=skipped) == ["z.txt", *in_folder]
    assert read("d/**", skipped=skipped) == in_folder
    assert read("d/**/c.txt", "*.txt", skipped=skipped) == ["d/a/deep/c.txt", "d/c.txt", "z.txt"]
    assert skipped.lines() == []


def test_a_folder_can_be_prepared_into_itself_again_and_says_what_it_skips(capsys):
    save("d/a.py", "a")
    save("d/a.pyc", b"\xa7\r\r\n\0\0\0\0")
    save("d/.git/HEAD", "ref")
    save("d/empty.py", "")
    Path("d/link.py").symlink_to("a.py")
    Path("d/loop").symlink_to(".")
    assert run("d", out="d/out") == run("d", out="d/out")
    assert stored_ids("d/out") == [[97, 256]]
    assert {
        "skipped 1 binary .pyc file: d/a.pyc",
        "skipped 1 hidden folder: d/.git",
        "skipped 1 empty document: d/empty.py",
        "skipped 1 repeated file: d/link.py",
        "skipped 1 circular link: d/loop",
        "skipped 3 prepared data files, such as d/out.bin",
    } <= set(capsys.readouterr().err.splitlines())


def test_a_folder_that_datasets_saved():
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_dict({"id": [1, 2], "text": ["ab", "c"]})).save_to_disk("saved")
    Dataset.load_from_disk("saved/train").map(lambda row: row)  # which leaves a cache of the same rows
    run("saved", workers=1)
    assert stored_ids() == [[*b"ab", 256], [*b"c", 256]]


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train/0.jsonl.gz", "validation/0.jsonl.gz"),
        ("wiki.train.txt", "wiki.valid.txt"),
    ],
)
@pytest.mark.parametrize("given", ["set", "set/**"])
def test_one_input_does_not_join_a_training_split_with_a_held_out_one(names, given):
    paths = [save(f"set/{name}", "") for name in names]
    with pytest.raises(InputError, match=r"several splits: .*train \(set/.*--join-splits"):
        find_files([given], "out", Skipped())
    with pytest.raises(InputError, match="several splits"):  # as a shell expands a pattern
        find_files([paths[0], str(Path(paths[1]).absolute())], "out", Skipped())
    assert len(find_files([given], "out", Skipped(), join_splits=True)) == 2


@pytest.mark.parametrize("name", ["all.jsonl", "all.parquet"])
def test_records_that_name_their_splits_stay_apart(name):
    from datasets import Dataset

    rows = Dataset.from_dict({"text": ["a", "b"], "split": ["train", "test"]})
    (rows.to_json if name.endswith("jsonl") else rows.to_parquet)(name)
    with pytest.raises(InputError, match=r"'split' holds several splits: train \(.* 1\), test \(.* 2\)"):
        run(name, workers=1, skip_bad_records=True)
    assert run(name, workers=1, join_splits=True).documents == 2


def test_a_chat_that_is_stored_as_json_stays_one_when_its_column_is_named():
    chat = '[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]'
    table = pyarrow.table({"messages": [chat, "plain"], "system": ["s", None]})
    pyarrow.parquet.write_table(table, "chats.parquet")
    reader = DocumentReader(find_files(["chats.parquet"], "out", Skipped()), "messages", Skipped())
    assert [document.utf8 for document in reader] == [b"system: s\nuser: q\nassistant: a\n", b"plain"]


def test_source_files_are_no_splits():
    assert read(*(save(f"code/{name}", name) for name in ("train.py", "test.py")), "code") == ["train.py", "test.py"]


def test_the_splits_that_datasets_saved_stay_apart_under_any_name():
    from datasets import Dataset, DatasetDict

    DatasetDict({name: Dataset.from_dict({"text": [name]}) for name in ("a", "b")}).save_to_disk("saved")
    with pytest.raises(InputError, match=r"saved holds several splits: a \(saved/a\), b \(saved/b\)"):
        read("saved")
    assert read("saved/b") == ["b"]


def test_bad_records_can_be_skipped_and_are_counted(capsys):
    lines = [
        b'{"text": "a"}',
        b'{"text": "\\ud83d"}',
        b"{",
        b'{"text": null}',
        b"{}",
        b'{"text": "\xe9"}',
        b'{"text": "b"}',
    ]
    save("crawl.jsonl", b"\n".join(lines))
    with pytest.raises(InputError, match=r"line 2: .*--skip-bad-records"):
        run("crawl.jsonl", workers=1)
    run("crawl.jsonl", workers=1, skip_bad_records=True)
    assert stored_ids() == [[97, 256], [98, 256]]
    assert "skipped 5 bad records, such as crawl.jsonl, line 2" in capsys.readouterr().err
