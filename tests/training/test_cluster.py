"""What a job on many nodes needs: few groups, every rank's warnings, a test of the links, and honest figures."""

import json
import logging
import os
import shutil
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime import watchdog
from attnres_train.checkpoint.saver import Saver
from attnres_train.data.batch import Batch
from attnres_train.inference.decoder import Decoder
from attnres_train.model.moe import router
from attnres_train.model.moe.config import MoEConfig
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.training import links, trainer
from attnres_train.training.job import join_job
from attnres_train.training.metrics import StepMetrics
from ranks import exit_codes, run_command, run_ranks, started_command
from small import engine_for, metrics_of, random_batch, small_config, status_of


def groups_made(config):
    calls, new_group = [], dist.new_group
    dist.new_group = lambda *args, **kwargs: calls.append(args) or new_group(*args, **kwargs)
    with join_job([config]) as job:
        job.begin(config)
    return len(calls)


def test_a_rank_makes_as_many_groups_in_a_larger_world():
    config = small_config("parallel.pp=2")
    assert len({*run_ranks(4, groups_made, config), *run_ranks(8, groups_made, config)}) == 1


def as_nodes(slow_rank):
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    timed = links._timed
    links._timed = lambda *args: timed(*args) * 0 + (1.0 if os.environ["RANK"] == str(slow_rank) else 0.01)
    accept = trainer.accept_step

    def warning(*args):
        logging.getLogger("attnres_train.test").warning("a disk is slow")
        return accept(*args)

    trainer.accept_step = warning


def test_a_slow_link_and_any_ranks_warning_are_shown(train_words):
    words = train_words("train.steps=1 train.global_batch=3")
    first, second, _ = run_command(3, *words, before=partial(as_nodes, 2))
    assert "Links between nodes" in first.stdout
    assert first.stdout.count("moves only") == 1 and "warning: rank 2 on" in first.stdout
    assert second == (0, "", "rank 1: a disk is slow\n")


def cut_at_step_2(prefix):
    accept = trainer.accept_step

    def cutting(loss, grad_norm, progress, *others):
        if progress.step == 1:
            os.truncate(f"{prefix}.bin", 10)
        return accept(loss, grad_norm, progress, *others)

    trainer.accept_step = cutting


def test_data_that_is_cut_short_in_a_run_ends_it_with_a_save(train, corpus, tmp_path):
    for ending in (".bin", ".idx"):
        shutil.copy(f"{corpus}{ending}", tmp_path / f"own{ending}")
    outcome = train(2, f"data.paths=[{tmp_path}/own]", code=2, before=partial(cut_at_step_2, tmp_path / "own"))
    assert "own.bin has been cut short" in outcome.stderr
    assert status_of(tmp_path / "run")["state"] == "failed"
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1


def test_check_warns_of_a_model_that_will_not_fit_and_of_too_little_data(corpus, tmp_path):
    words = f"model=paper_48b train.steps=1e6 run.device=cpu data.paths=[{corpus}] run.dir={tmp_path}"
    (outcome,) = run_command(1, "train", "--check", "--gpu-gib", "557", *words.split())
    assert (outcome.code, outcome.stdout) == (0, f"{tmp_path}\n")
    assert "this layout will not fit" in outcome.stderr and "the run repeats" in outcome.stderr


def stick_rank_1():
    watchdog.ROLL_CALL_SECONDS = 2.5
    if os.environ["RANK"] == "1":
        Decoder.step = lambda *_: time.sleep(600)


def test_generate_names_a_stuck_rank(trained_run, tmp_path):
    words = ["generate", trained_run, "--prompt", "a", "--temperature", 0, "--timeout", 3]
    with started_command(2, words, tmp_path, stick_rank_1) as processes:
        assert exit_codes(processes) == [1, 1]
    assert "rank 1 is stuck in" in (tmp_path / "0.log").read_text()


def slow_steps():
    step = Decoder.step
    Decoder.step = lambda *args: time.sleep(0.5) or step(*args)


def test_an_idle_copy_waits_for_as_long_as_another_advances(trained_run):
    words = [
        "generate",
        trained_run,
        "--prompt",
        "a",
        "--temperature",
        0,
        "--timeout",
        4,
        "--tp",
        1,
        "--max-tokens",
        12,
    ]
    assert [outcome.code for outcome in run_command(2, *words, before=slow_steps)] == [0, 0]


def step_flops(config):
    batch = random_batch(config)
    with engine_for(config) as engine:
        starts = (torch.arange(16) % 4 == 0).expand(4, -1)
        return StepMetrics(engine).flops_of(engine.own_rows(Batch(batch.tokens, batch.labels, starts)))


def test_flops_count_attention_within_documents():
    config = small_config("data.separate_documents=true parallel.pp=2")
    assert run_ranks(4, step_flops, config) == [64 * training_flops_per_token(small_config("train.seq_len=4"))] * 4


def test_a_run_records_what_its_first_weights_cost(train, tmp_path):
    train(1, "train.steps=2", "parent")
    train(1, f"train.steps=1 checkpoint.init_from={tmp_path / 'parent'}", "child")
    last = metrics_of(tmp_path / "parent")[-1]
    origin = json.loads((tmp_path / "child" / "origin.json").read_text())
    assert origin == {name: last[name] for name in ("tokens", "flops", "seconds")}


def test_very_negative_router_logits_are_normalised_exactly():
    logits = torch.tensor([[[-200.0, -201.0, -300.0, -300.0]]])
    _, weights, _, favoured, shares, _ = router._route(
        logits, torch.tensor([1.0, 1, 0, 0]), MoEConfig(4), False, torch.float32
    )
    assert sorted(weights[0].tolist()) == pytest.approx(logits[0, 0, :2].softmax(0).flip(0).tolist())
    assert (favoured * shares).sum() == pytest.approx(1)


def test_a_save_takes_no_more_host_memory_than_the_state():
    shards = [Shard(str(size), (size,), (0,), torch.ones(size)) for size in (1025, 3, 70_000)]
    copies = Saver(None, shards, None)._copies
    assert {copy.values.untyped_storage().nbytes() for copy in copies} == {sum(shard.values.nbytes for shard in shards)}
