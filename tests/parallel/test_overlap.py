"""What real ranks post, in which order, and what they compute meanwhile. Nothing here reads a clock."""

import gc
import os
import weakref
from collections import Counter
from itertools import groupby

import pytest
import torch.distributed as dist
from test_layouts import compare

import reference
from attnres_parallel.ops import async_collectives as exchanges
from attnres_parallel.ops.wgrad_backlog import OverlapBudget, WgradBacklog
from attnres_parallel.params import buckets
from attnres_parallel.params.gather import ParamGatherer
from attnres_parallel.pipeline.check import Post, check_posts
from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.program import ScheduleError
from attnres_train.model.passes import Computation, StartCollective, Wgrad
from attnres_train.optim import muon
from attnres_train.schema.cost import part_costs
from attnres_train.training.pipeline import Pipeline
from attnres_train.verify.order import first_fault, record_step
from ranks import run_command, run_ranks
from small import (
    HYBRID,
    K3,
    SMALL,
    assert_close,
    engine_for,
    metrics_of,
    own_rows,
    random_batch,
    routers_of,
    small_config,
    step_of,
)
from turns import slow

LINKS = {"tensor": "tp", "context": "cp", "nodes": "ep_across", "expert": "ep_within"}
GATHER, SCATTER, ALL_TO_ALL = "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"


def small_buckets_and_nodes():
    buckets.FEWEST_ELEMENTS, os.environ["LOCAL_WORLD_SIZE"] = 1, "2"


def posts_of(config):
    """(link or None, operation, elements, products meanwhile) for each post; the outline's starts; any fault."""
    small_buckets_and_nodes()
    with engine_for(config) as engine:
        trace, groups, pipeline = record_step(engine), engine.groups, engine.pipeline
        links = {getattr(groups, name).group_name: link for link, name in LINKS.items()}
        posts = [(links.get(post.communicator), post.operation, size, len(run)) for post, size, run in trace.posted]
        passes = [
            each
            for each in engine.runner.program(engine.pipeline.microbatches, is_training=True)
            if isinstance(each, Compute) and each.kind is not Pass.WEIGHTS
        ]
        steps = [step for each in passes for step in pipeline.outlines[each.stage][each.kind is Pass.BACKWARD]]
        return posts, [step for step in steps if isinstance(step, StartCollective)], first_fault(trace, groups.control)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (4, f"{HYBRID} parallel.tp=2 parallel.cp=2 parallel.ep=4 train.recompute=selective"),
        (4, "parallel.pp=2 parallel.vpp=2 parallel.ep=2 model.tie_embeddings=true"),
        *slow(
            (4, "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 parallel.ep=2 train.recompute=full"),
            (4, f"{HYBRID} parallel.cp=4 model.heads=2 train.global_batch=1"),
            (4, "parallel.pp=2 parallel.tp=2 parallel.ep=2 model.mtp_layers=1"),
            (2, f"{K3} parallel.tp=2 parallel.ep=2 train.recompute=full train.global_batch=1 residual.block_size=2"),
            (2, "parallel.tp=2 train.recompute=full train.global_batch=1 residual.block_size=3"),
            (2, "parallel.tp=2 train.recompute=full train.global_batch=1 residual=full"),
        ),
    ],
)
def test_the_ranks_post_in_one_order_and_as_the_outline_says(world, overrides):
    config = small_config(f"optim=adamw {overrides}")
    for posts, starts, fault in run_ranks(world, posts_of, config):
        assert fault is None
        found = [post for post in posts if post[0] and post[1] in (GATHER, SCATTER, ALL_TO_ALL)]
        # By runs, since tokens go out with a second message of their routes.
        assert [link for link, _ in groupby(post[0] for post in found)] == [
            link for link, _ in groupby(s.link for s in starts)
        ]
        exact = [post for post in found if post[0] in ("tensor", "context")]
        planned = [start for start in starts if start.link in ("tensor", "context")]
        sizes = {"tensor": config.parallel.tp, "context": config.parallel.cp}
        assert [(link, operation == SCATTER, size * (1 - 1 / sizes[link])) for link, operation, size, _ in exact] == [
            (start.link, start.is_sum, start.elements) for start in planned
        ]


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model.mtp_layers=2",
        f"{K3} parallel.tp=2 parallel.ep=2",
        f"{HYBRID} parallel.tp=2 parallel.ep=2 model.vocab_size=65536 train.seq_len=128",
    ],
)
def test_the_outline_has_the_models_arithmetic_and_weights(overrides):
    config = small_config(overrides)
    pipeline, costs = Pipeline(config, config.layout(2), "cpu"), part_costs(config)
    (passes,) = pipeline.outlines
    works = [step.work if isinstance(step, Wgrad) else step for steps in passes for step in steps]
    flops = sum(work.flops for work in works if isinstance(work, Computation))
    assert flops == pytest.approx(3 * sum(cost.flops for cost in costs) * pipeline.message_shape[0])
    for kind, ranks in {"split": config.parallel.tp, "routed": config.parallel.ep, "replicated": 1}.items():
        held = sum(weight.elements for weight in passes.weights if weight.kind == kind)
        assert held * ranks == sum(getattr(cost, kind) for cost in costs)


@pytest.mark.parametrize(
    ("overrides", "operations"),
    [
        ("", [GATHER, SCATTER]),
        ("parallel.ep=2 model.moe.dense_layers=0", [ALL_TO_ALL]),
        *slow(
            ("parallel.schedule=zbv", [GATHER, SCATTER]),
            ("parallel.tp=2 model.moe.experts=0", [GATHER, SCATTER]),
            ("parallel.cp=2", [ALL_TO_ALL]),
        ),
    ],
)
def test_most_of_what_travels_does_so_under_products(overrides, operations):
    def covered(keys):
        posts = run_ranks(2, posts_of, small_config(f"optim=adamw {overrides} {keys}"))[0][0]
        own = [[post for post in posts if post[1] == operation] for operation in operations]
        return [sum(size for *_, size, products in each if products) / sum(post[2] for post in each) for each in own]

    assert min(covered("")) > 0.75
    assert max(covered("parallel.overlap=false")) == 0


def weights_waited_for(config):
    return [products for _, operation, _, products in posts_of(config)[0] if operation == GATHER]


def test_weights_are_awaited_in_the_order_of_use():
    waits = run_ranks(2, weights_waited_for, small_config("model.moe.experts=0"))[0]
    assert waits == sorted(waits) and len(set(waits)) >= 7  # ahead of the embedding, each sublayer and the head


def shares_and_work(config):
    work, orthogonalise = [], muon.orthogonalise
    muon.orthogonalise = lambda matrices: work.append(len(matrices)) or orthogonalise(matrices)
    with engine_for(config) as engine:
        operations = Counter(each.post.operation for each in record_step(engine).posted)
        owned = sum(
            shard.values.numel() for shard in engine.shards(with_copies=False) if shard.name.startswith("weight/")
        )
        return operations[GATHER], operations[SCATTER], owned, sum(work) // 2


def test_more_replicas_than_matrices_share_state_and_work_evenly_in_as_many_collectives():
    keys = "model.layers=1 model.moe.experts=0 model.hidden=128 model.head_dim=32 model.mlp_hidden=128 model.kv_heads=4"
    config = small_config(f"{keys} train.global_batch=8")
    few, many = (run_ranks(world, shares_and_work, config) for world in (2, 8))
    assert len({rank[:2] for rank in few + many}) == 1
    owned, work = ([rank[place] for rank in many] for place in (2, 3))
    assert max(owned) <= 1.03 * sum(owned) / 8
    assert sorted(work) == [0] + [1] * 7


def whole_expert_matrices(config):
    buckets.FEWEST_ELEMENTS = 1
    with engine_for(config) as engine:
        (experts,) = (buffer for buffer in engine.optimizer_shards if buffer.replicas is engine.groups.expert_dp)
        return [shard.values.shape == shard.full_shape for shard in experts.shards(experts.master)]


def test_experts_fall_into_the_shards_whole():
    for are_whole in run_ranks(4, whole_expert_matrices, small_config("parallel.ep=2")):
        assert len(are_whole) == 2 * 4 * 3 // 2 and all(are_whole)


def is_freed_at_once(config):
    gc.disable()
    with engine_for(config) as engine:
        gradients = weakref.ref(engine.optimizer_shards[0].gradients)
    del engine
    return gradients() is None


def test_a_dropped_engine_frees_its_arenas_without_the_cycle_collector():
    assert all(run_ranks(2, is_freed_at_once, small_config()))


def compare_on_small_nodes(config):
    small_buckets_and_nodes()
    return compare(config)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (4, "parallel.ep=4 model.moe.top_k=3"),
        (4, f"{HYBRID} parallel.cp=4 model.heads=2 model.mla.rope=true train.micro_batch=2"),
        *slow(
            (6, "parallel.ep=6 parallel.tp=2 model.moe.experts=6 train.global_batch=6 train.recompute=full"),
            (4, "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 parallel.ep=2 parallel.overlap=false"),
            (5, "train.global_batch=5 model.qk_norm=false optim.qk_clip=0.5"),
            (4, f"{HYBRID} parallel.tp=2 parallel.cp=2 model.heads=2 data.separate_documents=true train.micro_batch=2"),
            (3, "parallel.cp=3 train.seq_len=18 model.qk_norm=false optim.qk_clip=0.5 train.recompute=full"),
            (
                6,
                f"{HYBRID} parallel.cp=6 model.head_dim=12 train.seq_len=24 model.qk_norm=false optim.qk_clip=0.5 "
                "data.separate_documents=true train.fast_paths=[fused_max_logit]",
            ),
        ),
    ],
)
def test_small_buckets_two_legs_and_shared_heads_equal_one_process(world, overrides):
    comparisons = run_ranks(world, compare_on_small_nodes, small_config(overrides))[0]
    assert not [str(comparison) for comparison in comparisons if comparison.failures]


def step_on_small_nodes(config, batch):
    small_buckets_and_nodes()
    return step_of(config, batch)


def test_two_legs_and_shared_heads_equal_the_reference():
    config = small_config(f"{HYBRID} parallel.cp=4 model.heads=2 parallel.ep=4 model.moe.top_k=3 train.global_batch=2")
    batch = random_batch(config, scored=[16, 5])
    state, result, gradients = run_ranks(4, step_on_small_nodes, config, batch)[0]
    loss, expected = reference.loss_and_gradients(state, batch, config)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert_close(gradients, expected, 5e-5)


def rows_sent(config, favourites):
    """Of one forward pass, by level and receiver, if every token chooses these experts."""
    small_buckets_and_nodes()
    sent, all_to_all = [], dist.all_to_all_single

    def counting(output, given, **options):
        sent.extend([options["input_split_sizes"]] * (given.shape[1:] == (config.model.hidden,)))
        return all_to_all(output, given, **options)

    with engine_for(config) as engine:
        routers_of(engine)[0].bias[favourites] = 10
        batch = own_rows(engine, random_batch(config))
        engine.compute_gradients(batch)  # some ranks get no token, in either pass
        dist.all_to_all_single = counting
        engine.evaluate(batch)
    return sent


def test_a_token_goes_once_to_a_node_and_once_to_a_rank():
    """Its three experts are on the second node: two on the first rank there, and one on the other."""
    config = small_config("model.layers=2 parallel.ep=4 model.moe.top_k=3")
    first_node, second_node = run_ranks(4, rows_sent, config, [4, 5, 6])[1:3]
    assert first_node == [[0, 16], [0, 0], [0, 0], [0, 0]]
    assert second_node == [[0, 16], [32, 32], [32, 32], [16, 16]]


def test_a_run_is_bit_equal_without_overlap_and_after_a_resume(train, tmp_path):
    keys = "parallel.pp=2 parallel.vpp=2 parallel.ep=2 model.layers=2 train.steps=4 eval.every=2 checkpoint.every=2"
    train(4, f"{keys} parallel.overlap=false residual=prenorm", name="blocking", before=small_buckets_and_nodes)
    for stop in (2, 4):
        train(4, f"{keys} residual=prenorm train.stop_at={stop}", before=small_buckets_and_nodes)
    blocking, overlapped = (
        [(row["loss"], row["grad_norm"], row.get("val_loss")) for row in metrics_of(tmp_path / name)]
        for name in ("blocking", "run")
    )
    assert overlapped == blocking


def forget_to_wait_for_the_head():
    wait_for = ParamGatherer.wait_for
    ParamGatherer.wait_for = lambda self, module: None if type(module).__name__ == "Head" else wait_for(self, module)
    buckets.FEWEST_ELEMENTS = 1


def reuse_a_buffer():
    post = exchanges.Transfer._post

    def then_touch(self, collective, output, given):
        post(self, collective, output, given)
        given.mul_(1)

    exchanges.Transfer._post = then_touch


def gather_by_communicator_on_one_rank():
    """gloo forgives this, as NCCL does until a GPU is too busy to run two collectives at once."""
    post = ParamGatherer._post
    ParamGatherer._post = lambda self, own: post(
        self, sorted(own, key=lambda bucket: bucket.buffer.replicas.group_name * dist.get_rank())
    )
    buckets.FEWEST_ELEMENTS = 1


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(reuse_a_buffer, "mul_ uses a buffer of"), (gather_by_communicator_on_one_rank, "different orders")],
)
def test_verify_names_a_broken_rule(fault, complaint):
    for outcome in run_command(2, "verify", *SMALL.split(), "parallel.ep=2", before=fault):
        assert outcome.code == 1
        assert complaint in outcome.stderr


def fault_without_a_wait(config):
    forget_to_wait_for_the_head()
    return posts_of(config)[2]


def test_weights_that_are_used_in_flight_are_noticed():
    assert "mm uses a buffer of" in run_ranks(2, fault_without_a_wait, small_config())[0]


def test_posts_must_agree_across_communicators():
    first, second, hop = Post("all", "a", (0, 1)), Post("all", "b", (1, 2)), Post("hop", "c", (2, 0))
    check_posts([[first, hop], [first, second], [second, hop]])
    with pytest.raises(ScheduleError, match="different orders"):
        check_posts([[hop, first], [first, second], [second, hop]])


def test_the_backlog_spreads_its_jobs_over_the_exchanges_of_two_passes():
    backlog = WgradBacklog()
    backlog.begin(OverlapBudget((1, 3), work=4), key="first")
    assert [job for name in "abcdefgh" for job in backlog.add(name, 1)] == []
    assert ["".join(backlog.overlap()) for _ in range(3)] == ["a", "bcd", ""]
    backlog.begin(OverlapBudget((1, 1), work=3), key=None)
    assert ["".join(backlog.overlap()) for _ in range(2)] == ["e", "fg"]
    backlog.begin(OverlapBudget(most_held=2), key="second")
    assert [job for name in "ijk" for job in backlog.add(name, 1)] == ["h", "i"]
    assert (list(backlog.finish("first")), list(backlog.finish("second"))) == ([], ["j", "k"])
