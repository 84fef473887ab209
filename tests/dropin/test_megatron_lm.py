"""Megatron-LM's own pretrain_gpt.py under our launcher. MEGATRON_LM lists the checkouts, as PATH lists folders."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from exported import exported_losses
from ranks import reserved_ports

CHECKOUTS = list(filter(None, os.environ.get("MEGATRON_LM", "").split(os.pathsep)))
COMMON = """
--transformer-impl local --distributed-backend gloo --use-cpu-initialization --mock-data --tokenizer-type NullTokenizer
--vocab-size 263 --make-vocab-size-divisible-by 4 --no-rope-fusion --no-masked-softmax-fusion --no-persist-layer-norm
--no-gradient-accumulation-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --num-workers 0 --log-interval 1
--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --group-query-attention
--num-query-groups 2 --kv-channels 10 --seq-length 16 --max-position-embeddings 16 --position-embedding-type rope
--normalization RMSNorm --norm-epsilon 1e-3 --swiglu --disable-bias-linear --attention-dropout 0 --hidden-dropout 0
--init-method-std 0.1 --micro-batch-size 1 --global-batch-size 4 --lr 0.01 --lr-decay-style constant --train-iters 3
--eval-iters 1 --eval-interval 100 --split 90,10,0 --save-interval 100 --no-save-rng --no-load-rng
"""
MOE = """
--untie-embeddings-and-output-weights --num-experts 4 --moe-ffn-hidden-size 24 --moe-router-topk 2
--moe-layer-freq [0,1,1,1] --moe-shared-expert-intermediate-size 24 --moe-router-score-function sigmoid
--moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2 --moe-router-load-balancing-type none
--moe-token-dispatcher-type alltoall --qk-layernorm
"""
ATTNRES = "--attnres-block-size 3"

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("checkout", CHECKOUTS, ids=lambda path: Path(path).name)]


def pretrain(checkout, folder, world, words, fails=False):
    """Returns all that the ranks print. Without our flags it is Megatron-LM alone."""
    launcher = ["-m", "attnres_train.megatron"] * ("--attnres" in words)
    command = [sys.executable, Path(__file__).parents[1] / "megatron_lm_on_cpu.py", checkout, folder / "dump.pt"]
    command += [*launcher, Path(checkout, "pretrain_gpt.py"), *COMMON.split(), *words.split()]
    with reserved_ports(1) as (port,), (folder / "log").open("w") as log:
        job = {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        ranks = [
            subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | job | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
                stdout=log,
                stderr=log,
            )
            for rank in range(world)
        ]
        try:
            codes = [rank.wait(280) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    printed = (folder / "log").read_text()
    assert all(codes) if fails else not any(codes), printed[-5000:]
    return printed


def figures(printed, name="lm loss"):
    return [float(value) for value in re.findall(rf"\| {name}: (\S+) \|", printed)]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("--mtp-num-layers 1 --untie-embeddings-and-output-weights", "--pipeline-model-parallel-size 2"),
        ("--add-qkv-bias", "--tensor-model-parallel-size 2"),
        (MOE, "--expert-model-parallel-size 2"),
    ],
    ids=["mtp", "dense", "moe"],
)
def test_it_continues_prenorm_and_two_ranks_train_as_one(checkout, tmp_path, model, layout):
    pretrain(checkout, tmp_path, 1, f"{model} --save prenorm")
    start = f"{model} --pretrained-checkpoint prenorm"
    plain = pretrain(checkout, tmp_path, 1, f"{start} --train-iters 1")
    two = pretrain(checkout, tmp_path, 2, f"{start} {ATTNRES} {layout} --save two --no-save-optim")
    one = pretrain(checkout, tmp_path, 1, f"{start} {ATTNRES} --save one")
    assert len(figures(one)) == 3 and figures(one)[0] == pytest.approx(figures(plain)[0], abs=1e-5)
    assert figures(two) == pytest.approx(figures(one), abs=1e-5)
    assert figures(two, "grad norm") == pytest.approx(figures(one, "grad norm"), abs=2e-3)  # it prints three decimals
    dump = torch.load(tmp_path / "dump.pt")
    for name, tolerance in [("one", 1e-5), ("two", 1e-3)]:  # the second has taken three steps of its own
        found = exported_losses(tmp_path / name, tmp_path / f"export-{name}", dump)
        torch.testing.assert_close(found, dump["losses"], atol=tolerance, rtol=0)


def test_an_export_has_the_rotary_factor_that_the_script_used_and_not_its_argument(checkout, tmp_path):
    pretrain(
        checkout, tmp_path, 1, f"{ATTNRES} --use-rope-scaling --rope-scaling-factor 1 --rotary-base 500000 --save run"
    )
    dump = torch.load(tmp_path / "dump.pt")
    found = exported_losses(tmp_path / "run", tmp_path / "export", dump)
    torch.testing.assert_close(found, dump["losses"], atol=1e-5, rtol=0)


@pytest.mark.timeout(1200)
def test_a_run_resumes_with_its_settings_and_no_others(checkout, tmp_path):
    pretrain(checkout, tmp_path, 1, "--save prenorm --train-iters 1")
    same = f"{ATTNRES} --pretrained-checkpoint prenorm --load run"
    unbroken = pretrain(checkout, tmp_path, 1, f"{same} --save run --save-interval 2")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("2")
    resumed = pretrain(checkout, tmp_path, 1, same)
    assert figures(resumed) == figures(unbroken)[2:] != []
    assert "with block_size=3" in pretrain(checkout, tmp_path, 1, "--attnres-block-size 2 --load run", fails=True)
    assert "decoder.final_layernorm.weight" in pretrain(checkout, tmp_path, 1, "--load run --finetune", fails=True)
