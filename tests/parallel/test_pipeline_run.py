"""What real ranks send and hold while they run the schedule."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import reference
from attnres_parallel.pipeline.executor import Executor
from attnres_parallel.pipeline.orders import Pass
from attnres_parallel.pipeline.p2p import P2PCommunicator
from attnres_train.model.aux_outputs import AuxOutputs
from ranks import run_ranks
from small import engine_for, own_rows, perturb, random_batch, small_config, state_of
from turns import slow

EIGHT_BLOCKS = (
    "model.layers=8 model.moe.dense_layers=0 residual.block_size=2 parallel.pp=4 parallel.vpp=2 "
    "parallel.cuts=[2,4,6,8,10,12,14] train.global_batch=6"
)


def bytes_at_the_send_call(config):
    sent, latest = {}, []
    isend, forward, backward = dist.isend, Executor._forward, Executor._backward

    def counting(tensor, *args, **kwargs):
        sent[latest[-1][:2]] = sent.get(latest[-1][:2], 0) + tensor.nbytes
        return isend(tensor, *args, **kwargs)

    dist.isend = counting
    Executor._forward = lambda self, compute, *args: latest.append(compute) or forward(self, compute, *args)
    Executor._backward = lambda self, compute: latest.append(compute) or backward(self, compute)
    with engine_for(config) as engine:
        return sent, engine.compute_gradients(random_batch(config)).pipeline_bytes


@pytest.mark.parametrize(
    ("overrides", "tensors"),
    [
        ("", [2, 3, 4, 3, 3, 3, 3]),
        ("parallel.block_cache=false", [2, 3, 4, 5, 6, 7, 8]),
        ("parallel.schedule=zbv", [2, 3, 4, 0, 2, 4, 6]),
        ("residual=prenorm", [1] * 7),
    ],
)
def test_bytes_at_the_send_call(overrides, tensors):
    results = run_ranks(4, bytes_at_the_send_call, small_config(f"{EIGHT_BLOCKS} {overrides}"))
    sent = {key: count for own, _ in results for key, count in own.items()}
    hop_bytes = [count * 6 * 16 * 32 * 4 for count in tensors]  # microbatches x tokens x hidden x float32
    assert [sent.get((Pass.FORWARD, hop), 0) for hop in range(7)] == hop_bytes
    assert [sent.get((Pass.BACKWARD, hop + 1), 0) for hop in range(7)] == hop_bytes
    assert {reported for _, reported in results} == {2 * sum(hop_bytes)}


def copies_of_blocks(config, evaluate):
    """After each forward pass, the live storages that hold each block's values; and any left after the step."""
    blocks, storages, most_copies = {}, [], 0

    def remember(tensor):
        storages.append((StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr(), tensor.detach().clone()))
        return tensor

    def after_stage(_, inputs, output):
        nonlocal most_copies
        for number, block in [*inputs[0].blocks.items(), *output.state.blocks.items()]:
            # The first reads have the embedding as their only source, so on the first rank they equal it.
            if number > 0 or dist.get_rank() > 0:
                blocks[inputs[1].tokens.data_ptr(), number] = remember(block).detach().clone()
        live = {pointer: values for storage, pointer, values in storages if not storage.expired()}
        for block in blocks.values():
            most_copies = max(most_copies, sum(holds(values, block) for values in live.values()))

    def holds(values, block):
        # A stack of blocks counts as a copy of each.
        whole_blocks = values.dtype == block.dtype and values.numel() % block.numel() == 0
        return whole_blocks and any(torch.equal(part, block) for part in values.reshape(-1, *block.shape))

    with engine_for(config) as engine:
        perturb(engine)
        weights = {StorageWeakRef(buffer.weights.untyped_storage()) for buffer in engine.optimizer_shards}
        for stage in engine.model.stages.values():
            stage.register_forward_hook(after_stage)
        gc.disable()  # a block must go when its last user does, not when the collector next runs
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: remember(tensor).detach(), lambda tensor: tensor):
            (engine.evaluate if evaluate else engine.compute_gradients)(random_batch(config))
        hidden = [storage for storage, _, values in storages if values.shape == (16, 32) and storage not in weights]
        return most_copies, len(hidden), sum(not storage.expired() for storage in hidden)


@pytest.mark.parametrize(
    ("overrides", "evaluate", "copies"),
    [
        ("", False, 1),
        ("", True, 1),
        ("parallel.block_cache=false", False, 2),
        *slow(("parallel.schedule=zbv", False, 1), ("train.recompute=full", False, 1)),
    ],
)
def test_a_rank_holds_each_block_once_and_none_after_the_step(overrides, evaluate, copies):
    results = run_ranks(4, copies_of_blocks, small_config(f"{EIGHT_BLOCKS} {overrides}"), evaluate)
    assert max(most for most, _, _ in results) == copies
    assert all(seen and not left for _, seen, left in results)


def evaluation(config, batch):
    with engine_for(config) as engine:
        perturb(engine)
        return state_of(engine), engine.evaluate(own_rows(engine, batch))


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (6, "parallel.pp=3 parallel.vpp=2"),
        (4, "parallel.pp=2 parallel.schedule=zbv parallel.tp=2"),
        (2, "parallel.cp=2"),
    ],
)
def test_evaluation_goes_through_the_pipeline(world, overrides):
    config = small_config(overrides)
    batch = random_batch(config, scored=[16, 0, 5, 9])
    for state, (loss_sum, tokens) in run_ranks(world, evaluation, config, batch):
        assert tokens == 30
        assert loss_sum / tokens == pytest.approx(reference.loss_and_gradients(state, batch, config)[0], rel=1e-6)


def events_around_sends(config):
    events, isend, wait, run = [], dist.isend, P2PCommunicator._wait, torch.autograd.backward
    dist.isend = lambda *args, **kwargs: events.append("send") or isend(*args, **kwargs)
    P2PCommunicator._wait = lambda self, consumer, count: (
        events.append((consumer.kind, count)) or wait(self, consumer, count)
    )
    torch.autograd.backward = lambda *args: events.append("backward") or run(*args)
    with engine_for(config) as engine:
        for module in engine.model.stage(dist.get_rank()).sublayers.values():
            module.register_forward_hook(lambda *_: events.append("sublayer"))
        engine.compute_gradients(random_batch(config))
    return events


def test_a_block_leaves_once_it_is_finished_and_a_relayed_blocks_gradient_is_awaited_last():
    config = small_config("model.layers=5 residual.block_size=2 parallel.pp=3 parallel.cuts=[2,7] train.global_batch=1")
    events = run_ranks(3, events_around_sends, config)[1]
    relayed, block = ["send"] * 2, ["sublayer", "sublayer", "send"]
    assert events[:11] == [(Pass.FORWARD, 2), *relayed, *block, *block, "sublayer", "send"]
    assert events[11:14] == [(Pass.BACKWARD, 3), "backward", (Pass.BACKWARD, 2)]


def hidden_tensors_kept(config):
    """Bytes that a forward pass leaves allocated, in units of one [tokens, hidden] tensor."""
    with engine_for(config) as engine:
        stage, (batch,) = engine.model.stages["0"], engine.objective(random_batch(config)).microbatches
        stage.head = None
        stage(None, batch, AuxOutputs())  # fills the cache of rotations
        with torch.profiler.profile(profile_memory=True) as profile:
            output = stage(None, batch, AuxOutputs())
        kept = sum(event.self_cpu_memory_usage for event in profile.events())
        return kept / output.state.blocks[0].nbytes


def test_full_recomputation_keeps_one_tensor_a_layer_and_the_blocks():
    shape = "model.layers=12 model.hidden=512 residual.block_size=6 train.seq_len=64 train.micro_batch=4"
    kept = {
        mode: run_ranks(1, hidden_tensors_kept, small_config(f"{shape} train.recompute={mode}"))[0]
        for mode in ("none", "selective", "full")
    }
    # Five blocks, and a partial sum at the eight layer ends inside blocks. The routing adds under one more.
    assert 13 <= kept["full"] < 14
    assert kept["selective"] < kept["none"] - 11 * 2  # each MoE layer spares two copies of its tokens, at least
