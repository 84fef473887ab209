"""What crosses between nodes, who connects to whom and when, and what a step leaves to the host."""

import os
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from attnres_parallel.params import buckets, matrices
from attnres_parallel.params.reduction import reduce_in_two_bytes
from attnres_parallel.pipeline.collective_trace import CollectiveTrace
from attnres_parallel.runtime import fusion
from attnres_parallel.runtime.control import Control
from attnres_train.training import trainer
from attnres_train.training.job import join_job
from attnres_train.training.links import check_links
from attnres_train.training.warm_up import warm_up
from attnres_train.verify.compare import compare_with_one_process
from attnres_train.verify.order import first_fault, record_step
from ranks import outcome_of, run_ranks
from small import (
    HYBRID,
    assert_close,
    engine_for,
    gradients_of,
    noise,
    own_rows,
    perturb,
    random_batch,
    small_config,
    state_of,
)
from turns import slow


def on_nodes_of(ranks):
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)


def summed_in_two_bytes(config, node_ranks):
    on_nodes_of(node_ranks)
    with join_job([config]) as job:
        _, groups = job.begin(config)
        gradients = noise(str(groups.rank), (groups.world.size() * 384,))
        own = gradients.chunk(groups.world.size())[groups.rank]
        reduce_in_two_bytes(gradients, own, groups.by_node[groups.tp_cp_dp])()
        return own


@pytest.mark.parametrize(("world", "node_ranks"), [(3, 1), (6, 2)])
def test_each_nodes_sum_is_rounded_once_and_added_in_float32(world, node_ranks):
    config = small_config(f"train.global_batch={world}")
    found = torch.cat(run_ranks(world, summed_in_two_bytes, config, node_ranks))
    given = torch.stack([noise(str(rank), (world * 384,)) for rank in range(world)])
    node_sums = given.view(-1, node_ranks, world * 384).sum(1)
    torch.testing.assert_close(found.double(), node_sums.bfloat16().double().sum(0), rtol=1e-6, atol=1e-6)


def gradients_and_their_bytes(config, node_ranks):
    """With the bytes of gradients that this rank posts in groups that span nodes, by dtype."""
    on_nodes_of(node_ranks)
    buckets.FEWEST_ELEMENTS = 1
    crossing = Counter()

    def counting(collective, output, given, *sizes, group, **options):
        nodes = {rank // node_ranks for rank in dist.get_process_group_ranks(group)}
        if len(nodes) > 1 and given.untyped_storage().data_ptr() in arenas:
            crossing[given.dtype] += given.nbytes
        return collective(output, given, *sizes, group=group, **options)

    with engine_for(config) as engine:
        perturb(engine)
        arenas = {buffer.gradients.untyped_storage().data_ptr() for buffer in engine.optimizer_shards}
        for name in ("reduce_scatter_tensor", "all_to_all_single"):
            setattr(dist, name, partial(counting, getattr(dist, name)))
        engine.compute_gradients(own_rows(engine, random_batch(config)))
        return gradients_of(engine), dict(crossing), first_fault(record_step(engine), engine.groups.control)


@pytest.mark.parametrize(
    "layout", ["", *slow("parallel.tp=2 parallel.ep=2 model.tie_embeddings=true", "parallel.cp=2 train.recompute=full")]
)
def test_bf16_gradients_cross_nodes_in_two_bytes_and_differ_by_one_rounding(layout):
    config = small_config(f"train.dtype=bfloat16 {layout}")
    (within_a_node, nothing, _), (across, crossing, fault) = (
        run_ranks(4, gradients_and_their_bytes, config, node_ranks)[0] for node_ranks in (4, 2)
    )
    assert not nothing and set(crossing) == {torch.bfloat16} and fault is None
    assert_close(across, within_a_node, 2**-8)


def test_float32_gradients_cross_nodes_as_they_are():
    (within_a_node, _, _), (across, crossing, _) = (
        run_ranks(2, gradients_and_their_bytes, small_config(), node_ranks)[0] for node_ranks in (2, 1)
    )
    assert set(crossing) == {torch.float32}
    assert_close(across, within_a_node, 0)


def work_under_the_embeddings_reduction(config):
    buckets.FEWEST_ELEMENTS = 1
    with engine_for(config) as engine:
        reductions = [each for each in record_step(engine).posted if each.post.operation == "_reduce_scatter_base_"]
    tables = [each for each in reductions if each.elements == config.model.vocab_size * config.model.hidden]
    return len(tables[-1].products)


@pytest.mark.parametrize("tied", [False, True])
def test_weight_gradients_run_while_the_embeddings_gradient_travels(tied):
    config = small_config(f"optim=adamw train.micro_batch=2 model.tie_embeddings={tied}")
    assert min(run_ranks(2, work_under_the_embeddings_reduction, config)) >= 4


def muon_in_many_deals(config):
    buckets.FEWEST_ELEMENTS = matrices.FEWEST_ELEMENTS = 1
    with engine_for(config) as engine:
        posted = record_step(engine).posted
        comparisons = compare_with_one_process(config, config.layout(3), engine.groups)
    return [each.elements for each in posted if each.post.operation == "hop"], [c.failures for c in comparisons]


def test_muons_exchange_has_no_empty_message_and_equals_one_process():
    for sizes, failures in run_ranks(3, muon_in_many_deals, small_config("train.global_batch=3")):
        assert len(sizes) > 8 and min(sizes) > 0 and not any(failures)


def posts_of_the_link_check(config):
    on_nodes_of(2)
    with join_job([config]) as job:
        _, groups = job.begin(config)
        trace = CollectiveTrace()
        with trace.recording():
            check_links(groups)
        return {each.post[::2] for each in trace.posted if each.elements > 1000}


def test_the_check_of_the_links_connects_only_counterparts():
    posts = run_ranks(6, posts_of_the_link_check, small_config("train.global_batch=6 run.check_links=false"))[1]
    assert posts == {("hop", (1, 3)), ("hop", (5, 1))}


def warmed_up_step(config, warms_up):
    """What the warm-up and the step each connect and compile, and the step's result."""
    on_nodes_of(2)
    chains = []

    def compiler(chain):
        def run(*arguments):
            shapes = [each.shape[1:] for each in arguments if isinstance(each, torch.Tensor)]
            chains.append((chain.__qualname__, *shapes))
            return chain(*arguments)

        return run

    def recorded(action):
        trace = CollectiveTrace()
        with trace.recording():
            action()
        compiled = set(chains)
        chains.clear()
        posts = {(each.post.communicator, each.post.ranks) for each in trace.posted}
        return {post for post in posts if post[0] != engine.groups.control.group.group_name}, compiled  # not NCCL's

    with engine_for(config) as engine:
        fusion.set_compiler(compiler)
        batch = own_rows(engine, random_batch(config))
        early = recorded(partial(warm_up, engine, batch)) if warms_up else None
        results = []
        passes = recorded(lambda: results.append(engine.compute_gradients(batch)))
        update = recorded(lambda: engine.update(0.01, results[0].grad_norm, 0))
        return early, passes, update, results[0], state_of(engine)


@pytest.mark.parametrize(
    "layout",
    [
        f"{HYBRID} parallel.pp=2 parallel.vpp=2 parallel.ep=2 model.mtp_layers=1",
        *slow(
            "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 model.tie_embeddings=true train.recompute=full",
            "parallel.ep=4 train.dtype=bfloat16",
        ),
    ],
)
def test_the_warm_up_connects_and_compiles_all_that_a_step_needs_and_changes_nothing(layout):
    config = small_config(layout)
    cold, warm = (run_ranks(4, warmed_up_step, config, warms_up) for warms_up in (False, True))
    for (connected, compiled), passes, update, _, _ in warm:
        assert passes[0] | update[0] <= connected
        if config.parallel.pp > 1:
            assert {chain[0] for chain in passes[1] - compiled} <= {"_sum_of_squares"} and compiled
    assert warm[0][3] == cold[0][3]
    assert_close(warm[0][4], cold[0][4], 0)


def test_kernels_are_cached_outside_the_temporary_folder_unless_the_user_chose_one(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    environment = {"XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": default_cache_dir()}
    monkeypatch.setattr(fusion, "os", SimpleNamespace(environ=environment, path=os.path))
    fusion.keep_compiled_kernels()
    assert all(environment[name].startswith(str(tmp_path)) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"))
    environment.update(TORCHINDUCTOR_CACHE_DIR="mine", TRITON_CACHE_DIR="mine too")
    fusion.keep_compiled_kernels()
    assert (environment["TORCHINDUCTOR_CACHE_DIR"], environment["TRITON_CACHE_DIR"]) == ("mine", "mine too")


def host_collectives_by_step(words):
    host_groups, among = [], Control.among.__func__
    Control.among = classmethod(lambda cls, jobs: host_groups.append(among(cls, jobs)) or host_groups[-1])
    counts, accept = [], trainer.accept_step

    def counting(*arguments):
        counts.append(sum(control.group._get_sequence_number_for_group() for control in host_groups))
        return accept(*arguments)

    trainer.accept_step = counting
    outcome = outcome_of(words)
    assert outcome.code == 0, outcome
    return counts


@pytest.mark.parametrize("keys", ["", "+callbacks.idle._target_=attnres_train.Callback data.separate_documents=true"])
def test_an_ordinary_step_has_no_collective_on_the_host(train_words, keys):
    words = train_words(f"parallel.pp=2 log.every=0 eval.every=0 diagnostics.every=0 {keys}")
    for first, *later in run_ranks(2, host_collectives_by_step, words):
        assert later[0] > first  # the first step is logged
        assert len(later) == 5 and len(set(later)) == 1
