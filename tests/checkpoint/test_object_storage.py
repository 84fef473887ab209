"""Checkpoints and data on a real S3-compatible server."""

import json
import os
import signal
from functools import partial

import pytest
import s3fs

from attnres_train.checkpoint import folder as folder_module
from attnres_train.checkpoint.storage import MANIFEST
from faults import signal_self
from ranks import exit_codes, run_command, started_command
from s3_server import KEYS, PROGRAM, s3_server, settings_for
from small import metrics_of

pytestmark = pytest.mark.skipif(not PROGRAM, reason="it needs SeaweedFS's `weed`, or micromamba for `make test`")


def use_server(port, **others):
    os.environ.update(settings_for(port) | others)


def die_within_the_second_save(port):
    use_server(port)
    write_shards = folder_module.write_shards

    def dying(path, shards):
        chunks = write_shards(path, shards)
        if "step_00000004" in str(path):
            signal_self(signal.SIGKILL)
        return chunks

    folder_module.write_shards = dying


@pytest.mark.slow
def test_a_run_reads_and_saves_there_and_a_save_is_whole_or_absent(train, train_words, corpus, tmp_path):
    common = "model.layers=2 parallel.pp=2 checkpoint.every=2 checkpoint.keep=2 diagnostics.every=0"
    keys = f"{common} data.paths=[s3://bucket/data/te*] checkpoint.dir=s3://bucket/run"
    (tmp_path / "server").mkdir()
    with s3_server(tmp_path / "server") as port:
        connect = partial(use_server, port)
        store = s3fs.S3FileSystem(
            False, settings_for(port)["AWS_ENDPOINT_URL"], *KEYS.values(), use_listings_cache=False
        )
        store.mkdir("bucket")
        for file in corpus.parent.iterdir():
            store.put_file(str(file), f"bucket/data/{file.name}")

        def whole():
            return [int(path.split("/")[2][5:]) for path in store.glob(f"bucket/run/*[0-9]/{MANIFEST}")]

        with started_command(2, train_words(keys), tmp_path, partial(die_within_the_second_save, port)) as job:
            assert -signal.SIGKILL in exit_codes(job)
        assert whole() == [2] and store.ls("bucket/run/step_00000004")
        assert "after step 2" in train(2, keys, before=connect).stdout
        assert whole() == [4, 6] and not store.glob("bucket/run/step_00000002/*")
        assert not (tmp_path / "run" / "checkpoints").exists()

        train(2, common, "local")
        local = tmp_path / "local" / "checkpoints" / "step_00000006"
        for file in local.glob("*.safetensors"):
            assert store.cat_file(f"bucket/run/step_00000006/{file.name}") == file.read_bytes()
        for origin in (tmp_path / "run", "s3://bucket/run/step_00000006"):
            (outcome,) = run_command(1, "eval", origin, "--json", before=connect)
            assert json.loads(outcome.stdout)["loss"] == pytest.approx(metrics_of(tmp_path / "local")[-1]["val_loss"])

        assert "belongs to the run in" in train(2, keys, "rival", code=2, before=connect).stderr
        refused = train(2, keys, code=2, before=partial(connect, AWS_SECRET_ACCESS_KEY="wrong"))
        assert "s3://bucket/" in refused.stderr and whole() == [4, 6]

        store.pipe_file("bucket/run/step_00000006/rank_00001.safetensors", b"damaged")
        assert "after step 4" in train(2, keys, before=connect).stdout
        assert whole() == [4, 6] and store.ls("bucket/run/step_00000006.damaged")
