"""`attnres prepare`, judged by megatron-core's own builder and reader."""

import gzip
import hashlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.metadata import read_metadata
from attnres_train.prepare.documents import Document
from attnres_train.prepare.progress import progress_bar
from attnres_train.prepare.workers import BATCH_BYTES, encode_in_order
from attnres_train.prepare.writer import open_dataset
from preparing import TEXTS, assert_megatron_writes_the_same, jsonl, run, save, stored_ids

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]

COMMAND = [sys.executable, "-m", "attnres_train", "prepare"]


def command(*words, **options):
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=60, **options)


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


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
        "tokenizer_fingerprint": load_tokenizer("bytes").fingerprint,
        **dict.fromkeys(["mask_checksum", "tokenizer_checksum", "hashes_checksum", "chat_template"], ""),
        "plain_start": 0,
        "plain_stop": 0,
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


def test_progress_gives_the_time_left(capsys):
    with progress_bar(total_bytes=400) as bar:
        bar.start_t = bar.last_print_t = bar.start_t - 40
        bar.update(100)
        assert re.search(r" 25%.*00:40<02:00", capsys.readouterr().err)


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
    save("d/notes.bin", "earlier")
    run(save("a.txt", "earlier"), workers=1)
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
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, process_group=0, preexec_fn=heed_ctrl_c) as process:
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
