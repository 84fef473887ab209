"""`attnres prepare`, judged by megatron-core's own builder and reader."""

import codecs
import gzip
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from attnres_parallel.errors import InputError
from attnres_train.data.metadata import read_metadata
from attnres_train.prepare.documents import MAX_DOCUMENT_BYTES, Document, DocumentReader, zstd
from attnres_train.prepare.inputs import find_files
from attnres_train.prepare.job import prepare
from attnres_train.prepare.progress import Progress, Skipped
from attnres_train.prepare.tokenizer import load_tokenizer
from attnres_train.prepare.workers import BATCH_BYTES, encode_in_order
from attnres_train.prepare.writer import open_dataset

pytestmark = pytest.mark.timeout(120)

COMMAND = [sys.executable, "-m", "attnres_train", "prepare"]
TEXTS = ["first\nof three", "naïve 残差 🙂\u2028", " a\r\nb "]
TEXT = "naïve 残差 🙂\n\nsecond line\n"


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 7, key: text}, ensure_ascii=False) + "\n" for text in texts)


def parquet(values, key="text", column_type=None):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({key: pyarrow.array(values, column_type)}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


JSONL = jsonl(TEXTS).encode()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(*inputs, skipped=None):
    skipped = skipped or Skipped()
    reader = DocumentReader(find_files(inputs, "out", skipped), "text", skipped)
    return [document.utf8.decode() for document in reader]


def run(*inputs, out="out", tokenizer="bytes", workers=2):
    return prepare(inputs, out, tokenizer_name=tokenizer, text_key="text", workers=workers)


def command(*words, **options):
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=60, **options)


def stored_ids(prefix="out"):
    dataset = IndexedDataset(prefix)
    return [dataset[number].tolist() for number in range(len(dataset))]


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_megatron_writes_the_same(prefix, documents, dtype):
    builder = IndexedDatasetBuilder("reference.bin", dtype)
    for ids in documents:
        builder.add_document(ids, [len(ids)])
    builder.finalize("reference.idx")
    for ending in (".bin", ".idx"):
        assert Path(prefix + ending).read_bytes() == Path("reference" + ending).read_bytes()


def word_tokenizer(vocabulary):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


# The output


def test_command_line_writes_the_dataset_and_its_metadata():
    prefix = "new folder/a=b 语料.v1.5"
    result = command(save("a.jsonl", jsonl(TEXTS, "body")), "--out", prefix, "--text-key", "body")
    assert (result.returncode, result.stdout) == (0, "")
    expected = [[*text.encode(), 256] for text in TEXTS]
    assert stored_ids(prefix) == expected
    assert "3 documents, 44 tokens" in result.stderr
    assert len(list(Path("new folder").iterdir())) == 3
    assert json.loads(Path(f"{prefix}.meta.json").read_text()) == {
        "format_version": 1,
        "tokenizer": "bytes",
        "vocab_size": 257,
        "eod_id": 256,
        "max_token_id": 256,
        "documents": 3,
        "tokens": 44,
        "text_bytes": 41,
        "checksum": "sha256:" + hashlib.sha256(Path(f"{prefix}.bin").read_bytes()).hexdigest(),
    }


def test_any_number_of_workers_writes_what_megatron_writes():
    # Later batches overtake the large first one, and the index is written in more than one chunk.
    texts = ["x" * 20 * BATCH_BYTES] + [f"document {number} " * (1 + number % 3) for number in range(70_000)]
    save("a.jsonl", jsonl(texts))
    assert run("a.jsonl", out="one", workers=1) == run("a.jsonl", out="three", workers=3)
    assert_megatron_writes_the_same("three", [[*text.encode(), 256] for text in texts], np.uint16)


def test_reading_stays_a_bounded_distance_ahead_of_writing():
    numbers = iter(range(200))
    documents = (Document(b"x" * BATCH_BYTES, "here") for _ in numbers)
    with closing(encode_in_order(documents, load_tokenizer("bytes"), workers=2)) as batches:
        next(batches)
    assert next(numbers) < 20


def test_progress_gives_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(Progress, "seconds", 20.0)
    Progress(total_bytes=400).update(bytes_read=100, tokens=5000)
    assert capsys.readouterr().err == " 25% read, 5,000 tokens, 250 tokens/s, 0:01:00 left\n"


def test_bytes_need_no_heavy_library():
    result = command(save("a.txt", "a"), "--out", "out", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "megatron", "transformers", "pyarrow"}


def test_only_the_first_rank_of_a_launcher_works():
    result = command(save("a.txt", "a"), "--out", "out", env={**os.environ, "RANK": "1", "LOCAL_RANK": "1"})
    assert result.returncode == 0
    assert not Path("out.bin").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:40], "out.meta.json is damaged"),
        (lambda text: "[]", "not a JSON object"),
        (lambda text: text.replace("eod_id", "other"), "eod_id is missing"),
        (lambda text: text.replace("257", '"257"'), "vocab_size is '257'"),
        (lambda text: '{"format_version": 2}', "format version 2.*Upgrade"),
    ],
)
def test_metadata_is_absent_whole_or_refused(change, message):
    assert read_metadata("out") is None
    assert run(save("a.txt", "a")) == read_metadata("out")
    save("out.meta.json", change(Path("out.meta.json").read_text()))
    with pytest.raises(InputError, match=message):
        read_metadata("out")


# Tokenizers


@pytest.mark.parametrize(("largest", "dtype"), [(65_535, np.uint16), (65_536, np.int32), (70_000, np.int32)])
def test_large_ids_are_stored_exactly(largest, dtype):
    ids = [number for number in (1, 65_535, 65_536, 70_000) if number <= largest]
    word_tokenizer({"</s>": 0} | {f"w{number}": number for number in range(1, largest + 1)}).save("t.json")
    metadata = run(save("a.txt", " ".join(f"w{number}" for number in ids)), tokenizer="t.json")
    assert stored_ids() == [[*ids, 0]]
    assert (metadata.vocab_size, metadata.max_token_id) == (largest + 1, largest)
    assert_megatron_writes_the_same("out", [[*ids, 0]], dtype)


@pytest.mark.parametrize("path", ["saved", "saved/tokenizer.json"])
def test_saved_settings_choose_the_end_but_never_cut_pad_or_add(path):
    from transformers import PreTrainedTokenizerFast

    backend = word_tokenizer({"<pad>": 0, "<s>": 1, "</s>": 2, "<end>": 3, "a": 4, "b": 5, "unused": 6})
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    backend.enable_truncation(3)
    backend.enable_padding(length=8, pad_token="<pad>")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained("saved")
    metadata = run(save("a.jsonl", jsonl(["a b a b a", "b"])), tokenizer=path)
    assert stored_ids() == [[4, 5, 4, 5, 4, 3], [5, 3]]
    assert (metadata.tokenizer, metadata.vocab_size, metadata.max_token_id) == (str(Path.cwd() / path), 7, 5)


@pytest.mark.parametrize(("split", "expected"), [(False, [1, 0, 1, 0]), (True, [2, 0])])
def test_special_tokens_in_the_text_follow_the_saved_setting(split, expected):
    from transformers import PreTrainedTokenizerFast

    backend = word_tokenizer({"</s>": 0, "a": 1, "<unk>": 2})
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", split_special_tokens=split)
    saved.save_pretrained("saved")
    run(save("a.txt", "a</s>a"), tokenizer="saved")
    assert stored_ids() == [expected]


def test_merge_dropout_is_turned_off():
    model = tokenizers.models.BPE({"</s>": 0, "a": 1, "aa": 2}, [("a", "a")], dropout=0.9)
    tokenizers.Tokenizer(model).save("t.json")
    assert load_tokenizer("t.json").encode([b"aa" * 50]).ids.tolist() == [2] * 50 + [0]


def test_code_that_comes_with_a_tokenizer_is_not_run():
    save("saved/custom.py", f"open({str(Path.cwd() / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    save("saved/tokenizer_config.json", json.dumps(settings))
    with pytest.raises(InputError, match="never run"):
        load_tokenizer("saved")
    assert not Path("ran").exists()


def test_unusable_tokenizers(monkeypatch):
    with pytest.raises(InputError, match=r"\./absent: no such file"):
        load_tokenizer("./absent")
    with pytest.raises(InputError, match=r"cannot load --tokenizer broken\.json"):
        load_tokenizer(save("broken.json", "{"))
    save("model/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="cannot load --tokenizer model"):
        load_tokenizer("model")
    word_tokenizer({"a": 0}).save("endless.json")
    with pytest.raises(InputError, match=r"no end-of-document token.*Set eos_token"):
        load_tokenizer("endless.json")
    word_tokenizer({"a": 0, "</s>": 1}).save("small.json")
    with pytest.raises(InputError, match=r"tokenizer failed on a\.txt"):
        run(save("a.txt", "unknown"), tokenizer="small.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="hf extra"):
        load_tokenizer("model")


# Files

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


# Failures


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.txt", "absent.txt"], "no such file or folder: absent.txt"),
        (["*.jsonl"], "no file matches *.jsonl"),
        (["blank.json"], "no documents in blank.json"),
        (["a.txt", "broken.json"], "broken.json, line 2"),
        (["pipe"], "pipe is a pipe or a device"),
        (["a.txt", "--workers", "0"], "--workers is 0"),
        (["a.txt", "--out", "d/"], "names a folder"),
        (["a.txt", "--out", "a.txt/out"], "cannot write a.txt/out.bin"),
        (["out.meta.json"], "would overwrite the input out.meta.json"),
        (["d", "--out", "d/notes"], "would overwrite the input d/notes.bin"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(words, message):
    for name in ("a.txt", "d/notes.bin", "out.bin", "out.idx", "out.meta.json"):
        save(name, "earlier")
    save("blank.json", "\n\n")
    save("broken.json", jsonl(["x" * BATCH_BYTES]) + "{")
    os.mkfifo("pipe")
    before = snapshot()
    result = command("--out", "out", "--workers", "1", *words)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert snapshot() == before


def test_a_full_disk_exits_1_and_keeps_the_earlier_output():
    run(save("a.txt", "earlier"))
    save("a.txt", "x" * 2**20)
    before = snapshot()
    result = command(
        "a.txt", "--out", "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    )
    assert result.returncode == 1
    assert result.stderr.startswith("attnres prepare: error: cannot write out.bin")
    assert snapshot() == before


def test_a_prefix_has_one_writer():
    with open_dataset("out", load_tokenizer("bytes")):
        with pytest.raises(InputError, match="another process is writing out"):
            run(save("a.txt", "a"))
        assert Path(".out.partial/dataset.bin").exists()


def kill_a_worker(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGKILL)  # the first child is multiprocessing's resource tracker


STOPS = {
    "ctrl-c": (lambda pid: os.killpg(pid, signal.SIGINT), 1, "interrupted"),
    "sigterm": (lambda pid: os.kill(pid, signal.SIGTERM), 1, "interrupted"),
    "dead worker": (kill_a_worker, 1, "a worker died with exit code -9"),
    "sigkill": (lambda pid: os.kill(pid, signal.SIGKILL), -9, ""),
}


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.parametrize(("stop", "exit_code", "message"), STOPS.values(), ids=STOPS)
def test_a_stopped_run_ends_at_once_and_leaves_no_dataset(stop, exit_code, message):
    save("long.jsonl.gz", gzip.compress(jsonl(["x" * 1000] * 1000).encode()) * 1000)
    staged = Path(".out.partial/dataset.bin")
    words = [*COMMAND, "long.jsonl.gz", "--out", "out", "--workers", "2"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while process.poll() is None and not (staged.exists() and staged.stat().st_size):
            time.sleep(0.01)
        stop(process.pid)
        _, stderr = process.communicate(timeout=20)  # also waits for the workers, which share this pipe
    assert process.returncode == exit_code
    assert message in stderr
    assert "Traceback" not in stderr
    assert not list(Path().glob("out.*"))
    assert staged.exists() == (exit_code == -9)

    run(save("a.txt", "a"))
    assert stored_ids() == [[97, 256]]
    assert not staged.parent.exists()
