"""Every layout against one process: initial weights, all gradients, and updates."""

from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from attnres_parallel.params.buffer import Bucket, ParamAndGradBuffer
from attnres_parallel.roles import Role
from attnres_train.optim import muon
from attnres_train.schema.cost import part_costs
from attnres_train.training.job import join_job
from attnres_train.verify.compare import compare_with_one_process
from ranks import run_command, run_ranks, torchrun
from small import HYBRID, OTHER_SCHEMES, SMALL, small_config
from turns import in_turns, slow


def compare(config):
    with join_job([config]) as job:
        return compare_with_one_process(config, *job.begin(config))


def assert_equals_one_process(world, overrides):
    comparisons = run_ranks(world, compare, small_config(overrides))[0]
    assert not [str(comparison) for comparison in comparisons if comparison.failures]
    assert len(comparisons[1].errors) > len(part_costs(small_config(overrides)))


PIPELINES = [
    (ranks, *rest)
    for ranks in (2, 3, 4)
    for rest in [(1, True, False), (1, False, True), (2, True, True), (2, False, False)]
]


@pytest.mark.parametrize(("ranks", "dp", "cache", "tied", "chunks"), in_turns(PIPELINES, [3, 1, 2], every=3))
def test_pipeline(ranks, chunks, dp, cache, tied):
    """14 sublayers in blocks of 3: stages are uneven, blocks end inside them, and the last block is short."""
    assert_equals_one_process(
        ranks * dp,
        f"model.layers=7 model.moe.experts=4 parallel.pp={ranks} parallel.vpp={chunks} parallel.block_cache={cache} "
        f"model.tie_embeddings={tied} train.global_batch={(ranks + 1) * dp}",
    )


@pytest.mark.parametrize(
    ("ranks", "microbatches", "schedule"),
    in_turns([(2, 1), (4, 1), (3, 2), (4, 7), (2, 5)], ["interleaved", "zbv"], every=2),
)
def test_any_number_of_microbatches(schedule, ranks, microbatches):
    assert_equals_one_process(
        ranks,
        f"model.layers=4 parallel.pp={ranks} parallel.vpp=2 parallel.schedule={schedule} "
        f"train.global_batch={microbatches}",
    )


@pytest.mark.parametrize(
    ("overrides", "schedule"),
    in_turns(
        [
            "residual=full",
            "residual=prenorm",
            "residual.block_size=50",
            "parallel.cuts=[0,1,6]",  # the embedding and the head alone on their stages
            "parallel.cuts=[0,3,6] residual=prenorm model.tie_embeddings=true",
            "parallel.cuts=[3,4,5] model.moe.dense_layers=2 optim=adamw",
            "parallel.block_cache=false train.recompute=full",
            "residual.kernels=triton train.seq_len=4 train.global_batch=2",
        ],
        ["interleaved", "zbv"],
        every=2,
    ),
)
def test_schemes_and_cuts(schedule, overrides):
    if "triton" in overrides and torch.cuda.is_available():
        overrides += " run.device=cuda run.share_gpus=true train.dtype=float32"
    assert_equals_one_process(2, f"parallel.pp=2 parallel.vpp=2 parallel.schedule={schedule} {overrides}")


@pytest.mark.parametrize("schedule", ["interleaved", "zbv"])
def test_chunks_on_one_rank(schedule):
    assert_equals_one_process(1, f"parallel.vpp=2 parallel.schedule={schedule} model.tie_embeddings=true")


DIMENSIONS = {
    "dp": "",
    "tp": "parallel.tp=2",
    "cp": "parallel.cp=2",
    "ep": "parallel.ep=2",
    "pp": "parallel.pp=2 parallel.vpp=2",
}


PAIRS = [*DIMENSIONS, *map("+".join, combinations(DIMENSIONS, 2))]
RECOMPUTE = ["none", "selective", "full"]


@pytest.mark.parametrize(("pair", "recompute"), in_turns(PAIRS, RECOMPUTE))
def test_each_dimension_and_pair(pair, recompute):
    names = pair.split("+")
    overrides = " ".join(DIMENSIONS[name] for name in names)
    assert_equals_one_process(2 ** len(names), f"{overrides} train.recompute={recompute} train.global_batch=8")


@pytest.mark.parametrize(
    ("schedule", "recompute"), in_turns(["interleaved parallel.vpp=2", "1f1b", "zbv"], RECOMPUTE, every=3)
)
def test_eight_ranks_with_pipeline_tensor_and_expert_parallelism(schedule, recompute):
    assert_equals_one_process(
        8,
        f"parallel.pp=2 parallel.tp=2 parallel.ep=4 parallel.schedule={schedule} train.recompute={recompute} "
        "model.tie_embeddings=true train.micro_batch=2 train.global_batch=12",
    )


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (4, "parallel.cp=4 parallel.ep=4"),  # fewer key heads than ranks
        (3, "train.global_batch=6 model.tie_embeddings=true"),
        *slow(
            (8, "parallel.pp=2 parallel.tp=2 parallel.cp=2 parallel.ep=2 parallel.schedule=zbv train.micro_batch=2"),
            (3, "parallel.pp=3 parallel.schedule=interleaved train.global_batch=6"),  # with one chunk
            (3, "parallel.cp=3 model.heads=6 train.seq_len=18 train.micro_batch=2"),  # nor a multiple of them
            (6, "parallel.tp=2 parallel.ep=3 model.moe.experts=6 train.global_batch=6"),
        ),
    ],
)
def test_awkward_sizes(world, overrides):
    assert_equals_one_process(world, overrides)


@pytest.mark.parametrize(("number", "scheme"), in_turns(list(enumerate(OTHER_SCHEMES)), every=6))
def test_other_schemes_under_pipeline_chunks_and_tensor_parallelism(number, scheme):
    """The rest of the layout takes turns."""
    rest = ["parallel.schedule=zbv train.recompute=full", "parallel.ep=2", "parallel.block_cache=false"][number % 3]
    assert_equals_one_process(4, f"parallel.pp=2 parallel.vpp=2 parallel.tp=2 parallel.cuts=[1,2,5] {scheme} {rest}")


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (2, "parallel.tp=2 model.mla.rope=true"),
        (4, "parallel.pp=2 parallel.schedule=zbv parallel.ep=2 train.recompute=full"),
        *slow(
            (2, "parallel.cp=2 model.mla.rope=true train.recompute=selective"),
            (4, "parallel.tp=2 parallel.cp=2 data.separate_documents=true train.recompute=full residual=mhc"),
            (8, "parallel.pp=2 parallel.vpp=2 parallel.tp=2 model.qk_norm=false optim.qk_clip=0.5"),
            (4, "parallel.tp=2 parallel.cp=2 model.qk_norm=false optim.qk_clip=0.5 model.kv_heads=4"),
        ),
    ],
)
def test_kda_and_mla(world, overrides):
    assert_equals_one_process(world, f"{HYBRID} train.seq_len=20 train.micro_batch=2 {overrides}")


@pytest.mark.slow
def test_verify_under_torchrun():
    outcome = torchrun(4, "verify", "parallel.pp=2", "parallel.vpp=2", "model.tie_embeddings=true", "run.device=cpu")
    assert outcome.code == 0, outcome.stderr
    assert "equals one process" in outcome.stdout


def sum_in_another_order_on_several_ranks():
    """As a GPU's kernels may, when a layout batches other matrices together."""
    orthogonalise, all_gather_params = muon.orthogonalise, ParamAndGradBuffer.round_master

    def note_the_layout(self):
        flipped = lambda matrices: orthogonalise(matrices.flip(1, 2)).flip(1, 2)  # noqa: E731
        muon.orthogonalise = flipped if self.replicas.size() > 1 else orthogonalise
        return all_gather_params(self)

    ParamAndGradBuffer.round_master = note_the_layout


def test_verify_allows_for_the_order_of_summation_in_muon():
    words = ["verify", "run.device=cpu", "model.layers=6", "train.global_batch=2", "train.micro_batch=1"]
    outcome, _ = run_command(2, *words, before=sum_in_another_order_on_several_ranks)
    assert outcome.code == 0, outcome
    (line,) = (line for line in outcome.stdout.splitlines() if "from equal gradients" in line)
    print(line)
    assert not line.endswith("0.0e+00")


NOTHING = SimpleNamespace(wait=lambda: None)


def forget_to_reduce_queries():
    reduce = Bucket.reduce
    Bucket.reduce = lambda self: NOTHING.wait if self.buffer.role is Role.QUERY else reduce(self)


def forget_to_publish():
    gather, calls = Bucket.gather, []
    Bucket.gather = lambda self: calls.append(self) or (gather(self) if calls.count(self) <= 2 else NOTHING)


@pytest.mark.parametrize(
    ("fault", "named"), [(forget_to_reduce_queries, "first layers.0.mlp.depth_query"), (forget_to_publish, "updates")]
)
def test_verify_names_what_a_fault_changed(fault, named):
    for outcome in run_command(2, "verify", *SMALL.split(), "parallel.tp=2", before=fault):
        assert outcome.code == 1
        assert named in outcome.stderr
