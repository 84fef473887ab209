"""Saving, resuming under any layout, and what happens to checkpoints that are damaged, old or in the way."""

import errno
import json
import pickle
import re
import resource
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint import folder as folder_module
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.places import find_checkpoint
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.files import tensors as tensor_files
from ranks import run_ranks, wait_until
from small import assert_close, engine_for, metrics_of, noise, small_config, state_of, status_of
from turns import slow

EXACT = ("step", "tokens", "loss", "grad_norm", "lr", "expert_load_max")
ONE_LAYER = "model.layers=1 model.moe.dense_layers=0 diagnostics.every=0"


def names_in(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def tensors_in(checkpoint):
    """By the documented format, with none of the product's code."""
    tensors = {}
    for chunk in json.loads((checkpoint / "manifest.json").read_text())["chunks"]:
        box = tuple(slice(at, at + size) for at, size in zip(chunk["start"], chunk["shape"], strict=True))
        whole = tensors.setdefault(chunk["name"], torch.full(chunk["full_shape"], torch.nan))
        assert whole[box].isnan().all(), "stored twice"
        whole[box] = load_file(checkpoint / chunk["file"])[chunk["name"]]
    return tensors


def assert_same_run(first, second, step):
    rows = [{row["step"]: [row[key] for key in EXACT] for row in metrics_of(run)} for run in (first, second)]
    assert rows[0] == rows[1]
    assert metrics_of(first)[-1]["val_loss"] == metrics_of(second)[-1]["val_loss"]
    last = [run / "checkpoints" / f"step_{step:08d}" for run in (first, second)]
    assert_close(*map(tensors_in, last), 0)
    assert Manifest.read(last[0]).progress == Manifest.read(last[1]).progress


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "optim=adamw train.dtype=bfloat16"),
        (2, "parallel.pp=2 parallel.vpp=2 model.tie_embeddings=true"),
        *slow(
            (4, "parallel.pp=2 parallel.vpp=2 model.tie_embeddings=true"),
            (4, "parallel.tp=2 parallel.ep=4 optim.schedule=wsd optim.decay_fraction=0.5"),
        ),
    ],
)
def test_three_runs_of_three_steps_are_bit_equal_to_one_of_nine(train, tmp_path, world, overrides):
    """The first restart is in the warm-up, and the second in the decay."""
    overrides += " train.steps=9 optim.warmup_steps=4"
    train(world, overrides, "unbroken")
    for step in (3, 6):
        train(world, f"{overrides} train.stop_at={step}")
        assert status_of(tmp_path / "run") == {"state": "stopped", "step": step, "reason": f"train.stop_at={step}"}
    assert "after step 6" in train(world, overrides).stdout
    assert status_of(tmp_path / "run") == {"state": "finished", "step": 9, "reason": None}
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 9)


def test_a_run_goes_on_under_other_layouts(train, tmp_path):
    train(1, name="unbroken")
    train(2, "train.stop_at=2")
    train(4, "train.stop_at=4 parallel.tp=2 parallel.ep=2")
    train(3, "parallel.pp=3 parallel.schedule=zbv train.micro_batch=2")
    for resumed, unbroken in zip(metrics_of(tmp_path / "run"), metrics_of(tmp_path / "unbroken"), strict=True):
        assert [resumed[key] for key in EXACT] == pytest.approx([unbroken[key] for key in EXACT], rel=1e-4)


def save_noise(config, folder):
    with engine_for(config) as engine:
        for shard in engine.shards(with_copies=True):
            shard.values.copy_(noise(shard.name, shard.full_shape)[shard.box])
        Checkpoints(folder, engine.groups.control).save(Manifest(Progress(1), {}, [], []), engine.shards(False))


def load(config, folder):
    with engine_for(config) as engine:
        try:
            folder_module.load(
                path := find_checkpoint(folder), Manifest.read(path), engine.shards(True), engine.groups.control
            )
        except InputError as error:
            return str(error)
        for shard in engine.shards(with_copies=True):
            assert torch.equal(shard.values, noise(shard.name, shard.full_shape)[shard.box]), shard.name
        return state_of(engine)


def test_every_value_returns_to_its_place_in_any_layout(tmp_path):
    tied = "model.tie_embeddings=true"
    run_ranks(8, save_noise, small_config(f"{tied} parallel.pp=2 parallel.tp=2 parallel.ep=2"), tmp_path)
    stored = tensors_in(tmp_path / "checkpoints" / "step_00000001")
    assert {path.suffix for path in (tmp_path / "checkpoints" / "step_00000001").iterdir()} == {".json", ".safetensors"}
    for world, layout in [(1, ""), (3, "parallel.pp=3 parallel.vpp=2"), (4, "parallel.cp=2 parallel.ep=4")]:
        assert_close(run_ranks(world, load, small_config(f"{tied} {layout}"), tmp_path)[0], stored, 0)
    for other, complaint in [
        ("model.layers=4", "lacks weight/layers.3"),
        ("model.layers=2", "layers.2.attention.depth_key_norm, which this model lacks"),
        ("model.mlp_hidden=48", "as [32, 56], but the model needs [32, 48]"),
    ]:
        assert all(complaint in text for text in run_ranks(2, load, small_config(f"{tied} {other}"), tmp_path))


def test_a_finished_run_is_left_alone_until_it_is_lengthened(train, tmp_path):
    train(1, "checkpoint.every=2 checkpoint.keep=2")
    assert names_in(tmp_path / "run") == ["step_00000004", "step_00000006"]
    assert "Finished at step 6.\nTo train on, raise train.steps." in train(1).stdout
    assert len(metrics_of(tmp_path / "run")) == 6

    output = train(1, "train.steps=7 optim.lr=0.0015 optim.min_lr_ratio=1").stdout
    assert "optim.lr changes from 0.003 to 0.0015" in output
    assert [(row["step"], row["lr"]) for row in metrics_of(tmp_path / "run")[6:]] == [(7, 0.0015)]


def test_changes_that_would_spoil_the_run_are_refused(train, tmp_path, corpus):
    train(1, "train.stop_at=3")
    (tmp_path / "other.txt").write_text("other text " * 100)
    assert main(["prepare", str(tmp_path / "other.txt"), "--out", str(tmp_path / "other"), "--workers", "1"]) == 0
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*") if path.is_file()}
    for change in [
        "model.hidden=48",
        "model.rope_base=50.0",
        "residual.block_size=2",
        "residual.name=prenorm",
        "optim.name=adamw",
        "run.seed=1",
        "train.seq_len=8",
        "train.steps=2",
        "data.val_fraction=0.5",
    ]:
        assert change in train(2, change, code=2).stderr
    assert "text.bin" in train(1, f"data.paths=[{tmp_path}/other]", code=2).stderr
    assert files == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*") if path.is_file()}

    shutil.copytree(corpus.parent, tmp_path / "moved")
    train(1, f"data.paths=[{tmp_path}/moved/text] train.stop_at=4")
    assert "other joins" in train(1, f"data.paths=[{tmp_path}/other,{corpus}] train.stop_at=5").stdout
    train(1, f"data.paths=[{tmp_path}/other]", code=2)
    train(1, f"data.paths=[{tmp_path}/other] data.allow_changes=true")


def test_one_changed_token_is_noticed(train, tmp_path, corpus):
    shutil.copytree(corpus.parent, tmp_path / "copy")
    train(1, f"data.paths=[{tmp_path}/copy/text] train.stop_at=1")
    with (tmp_path / "copy" / "text.bin").open("r+b") as file:
        file.seek(12344)
        file.write(b"\x01")
    assert "copy/text.bin" in train(1, f"data.paths=[{tmp_path}/copy/text]", code=2).stderr


def test_the_last_few_and_every_nth_are_kept(train, tmp_path):
    train(2, "train.steps=10 checkpoint.every=2 checkpoint.keep=2 checkpoint.keep_every=3")
    assert [int(name[5:]) for name in names_in(tmp_path / "run")] == [3, 6, 9, 10]


def test_what_cannot_be_deleted_does_not_block_saving(train, tmp_path):
    train(1, "train.stop_at=2 checkpoint.every=1")
    folder = tmp_path / "run" / "checkpoints"
    (folder / "step_00000001").symlink_to((folder / "step_00000001").rename(tmp_path / "archive"))
    (folder / "step_00000002" / "rank_00007.safetensors").mkdir()
    assert "Cannot delete" in train(1, "checkpoint.every=1 checkpoint.keep=1").stdout
    assert names_in(tmp_path / "run") == ["step_00000002", "step_00000006"]
    assert (tmp_path / "archive" / "manifest.json").exists()


def fail_to_read():
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    tensor_files.safe_open = failing


def test_a_read_error_is_no_damage_and_missing_checkpoints_are_no_new_run(train, tmp_path):
    train(1, "checkpoint.every=3")
    assert "Input/output error" in train(2, code=1, before=fail_to_read).stderr
    assert names_in(tmp_path / "run") == ["step_00000003", "step_00000006"]
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    assert "empty or gone" in train(2, code=2).stderr


def test_a_harmful_update_does_not_evict_the_last_good_checkpoint_and_the_advice_works(train, tmp_path):
    overrides = "checkpoint.every=1 checkpoint.keep=1 train.max_skipped_steps=1"
    train(1, f"{overrides} train.stop_at=2")
    advice = re.search(r"data.skip_steps=[][\d,]+", train(1, f"{overrides} optim.lr=1e30", code=1).stderr)[0]
    assert "after step 2" in train(1, f"{overrides} {advice}").stdout
    assert metrics_of(tmp_path / "run")[-1]["skipped_steps"] == 0


def test_a_new_run_starts_from_old_weights(train, tmp_path):
    train(2, name="first")
    longer = f"checkpoint.init_from={tmp_path}/first train.seq_len=32 model.rope_base=1e6 optim=adamw parallel.pp=2"
    assert "starts anew" in train(2, f"{longer} optim.lr=0 model.moe.bias_rate=0 train.stop_at=1").stdout
    old, new = (
        tensors_in(tmp_path / "first/checkpoints/step_00000006"),
        tensors_in(tmp_path / "run/checkpoints/step_00000001"),
    )
    assert_close(*({k: v for k, v in state.items() if k.startswith(("weight", "buffer"))} for state in (new, old)), 0)
    assert (tmp_path / "run" / "run.json").read_text() != (tmp_path / "first" / "run.json").read_text()

    assert (
        "model.layers=4" in train(1, f"checkpoint.init_from={tmp_path}/first model.layers=4", "deeper", code=2).stderr
    )
    assert "neither a checkpoint" in train(1, f"checkpoint.init_from={tmp_path}/nothing", "lost", code=2).stderr
    shutil.rmtree(tmp_path / "first")
    assert "after step 1" in train(2, longer).stdout


def test_going_back_to_skip_data_happens_once(train, tmp_path):
    skip = f"{ONE_LAYER} checkpoint.every=2 data.skip_steps=[[4,5]]"
    train(2, skip, "unbroken")
    train(2, f"{ONE_LAYER} checkpoint.every=2 train.stop_at=5")
    assert "after step 2" in train(2, f"{skip} train.stop_at=5").stdout
    assert {"step_00000004.abandoned", "step_00000005.abandoned"} < set(names_in(tmp_path / "run"))
    assert "after step 5" in train(2, skip).stdout
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 6)
    assert "data.skip_steps=[[1,2]]" in train(2, f"{ONE_LAYER} data.skip_steps=[[1,2]]", code=2).stderr


def hold_the_save_until_the_next_steps(folder):
    write_shards = folder_module.write_shards

    def late(*args):
        wait_until(lambda: metrics_of(folder)[-1]["step"] >= 4)
        return write_shards(*args)

    folder_module.write_shards = late


def test_training_goes_on_during_a_save_and_does_not_leak_into_it(train, tmp_path):
    overrides = f"{ONE_LAYER} checkpoint.every=2 train.stop_at=4"
    train(2, f"{overrides} checkpoint.background=false", "blocking")
    train(2, overrides, before=partial(hold_the_save_until_the_next_steps, tmp_path / "run"))
    assert_close(*(tensors_in(tmp_path / name / "checkpoints" / "step_00000002") for name in ("run", "blocking")), 0)


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_loading_runs_no_code(train, tmp_path):
    train(1, "train.stop_at=1")
    for path in (tmp_path / "run" / "checkpoints" / "step_00000001").iterdir():
        original = path.read_bytes()
        path.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
        assert path.name in train(1, code=2).stderr
        path.write_bytes(original)
    assert not (tmp_path / "sprung").exists()


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGES = [
    ("rank_00001.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-100])),
    ("rank_00001.safetensors", flip_last_byte),
    ("rank_00000.safetensors", Path.unlink),
    ("manifest.json", lambda path: path.write_text(path.read_text().replace('"samples": 16', '"samples": 17'))),
    ("manifest.json", Path.unlink),
]


def test_a_damaged_checkpoint_is_passed_over_aloud(train, tmp_path):
    run = tmp_path / "run"
    train(2, ONE_LAYER, "unbroken")
    train(2, f"{ONE_LAYER} checkpoint.every=2 train.stop_at=4")
    whole = run.rename(tmp_path / "whole")
    for file, spoil in DAMAGES:
        shutil.copytree(whole, run)
        spoil(run / "checkpoints" / "step_00000004" / file)
        output = train(2, f"{ONE_LAYER} checkpoint.every=2").stdout
        assert "Passed over step_00000004" in output
        assert file in output
        assert "after step 2" in output
        assert_same_run(run, tmp_path / "unbroken", 6)
        shutil.rmtree(run)


def test_a_run_without_a_whole_checkpoint_never_starts_afresh(train, tmp_path):
    train(1, "train.stop_at=2")
    checkpoint = tmp_path / "run" / "checkpoints" / "step_00000002"
    flip_last_byte(checkpoint / "rank_00000.safetensors")
    assert "can be used" in train(1, code=2).stderr
    (checkpoint / "manifest.json").write_text('{"format_version": 3}')
    assert "Upgrade" in train(1, code=2).stderr
    assert names_in(tmp_path / "run") == ["step_00000002"]


def fill_the_second_ranks_disk():
    write_shards = folder_module.write_shards

    def limited(*args):
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return write_shards(*args)

    folder_module.write_shards = limited


def test_a_failed_save_stops_all_ranks_and_keeps_the_last_checkpoint(train, tmp_path):
    train(2, "train.stop_at=2 checkpoint.keep=1")
    failure = train(2, "checkpoint.every=2 checkpoint.keep=1", code=1, before=fill_the_second_ranks_disk)
    assert "rank_00001.safetensors" in failure.stderr
    assert status_of(tmp_path / "run")["state"] == "failed"
    assert "after step 2" in train(2, "checkpoint.keep=1").stdout
    assert names_in(tmp_path / "run") == ["step_00000006"]


def test_check_looks_at_the_weights_to_start_from(train, tmp_path):
    train(1, "train.steps=1", name="first")
    words = f"--check checkpoint.init_from={tmp_path / 'first'}"
    train(1, words)
    assert "model.layers=3" in train(1, f"{words} model.layers=2", code=2).stderr
    assert "Correct the path" in train(1, f"{words}/nothing", code=2).stderr
    train(1, f"{words}/nothing", name="first")  # a run that resumes has no use for them
