"""Caches, chunks and shards against the training forward pass, and what they promise about memory and graphs."""

import weakref
from dataclasses import replace

import pytest
import torch

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.groups import make_groups
from attnres_train.inference import decoder as decoder_module
from attnres_train.inference.decoder import Decoder
from attnres_train.inference.launch import join_ranks, layout_for
from attnres_train.inference.model import Model
from attnres_train.kernels import cached_attention
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.moe import decoding as experts
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import Sequences
from attnres_train.training.engine import Engine
from ranks import run_ranks
from simulated_graphs import SimulatedPool
from small import HYBRID, K3, OTHER_SCHEMES, perturb, small_config

LENGTHS, STEPS = (19, 1, 7), 4  # beyond a chunk of the delta rule, and shorter than its convolution
TOKENS = torch.randint(264, (len(LENGTHS), max(LENGTHS) + STEPS), generator=torch.Generator().manual_seed(0))


def training_logits(config, groups):
    """The weights by name, and the logits [B, S, V] of TOKENS. `groups` make each rank a job of its own."""
    engine, heads_input = Engine(config, config.layout(1), groups), []
    engine.initialise()
    perturb(engine)
    stage = engine.model.stage(0)
    finish = stage.scheme.finish
    stage.scheme.finish = lambda state: heads_input.append(finish(state)) or heads_input[0]
    with torch.no_grad():
        stage(DepthState(), Microbatch.of(TOKENS, TOKENS, Sequences(len(TOKENS))), AuxOutputs())
        logits = (heads_input[0] @ stage.head.weight.T).unflatten(0, (-1, len(TOKENS))).transpose(0, 1)
    return {shard.name: shard.values for shard in engine.shards(with_copies=True)}, logits


def model_with(weights, config, groups):
    model = Model(config, groups)
    for shard in model.shards():
        shard.values.copy_(weights[shard.name][shard.box])
    return model


def worst_error(model, expected, chunk):
    """The largest relative error in any one position's logits, of the prompts and of the steps after them."""
    lengths, everyone = torch.tensor(LENGTHS), torch.arange(len(LENGTHS))
    prompts = [row[:length].tolist() for row, length in zip(TOKENS, LENGTHS, strict=True)]
    sequences, positions = torch.where(torch.arange(max(LENGTHS)) < lengths.unsqueeze(1))
    pairs = [(model.logits(Decoder(model, prompts).read_prompts(chunk, positions, sequences)), sequences, positions)]
    decoder = Decoder(model, prompts)
    pairs.append((decoder.prefill(chunk), everyone, lengths - 1))
    pairs += [(decoder.step(TOKENS[everyone, lengths + i]).clone(), everyone, lengths + i) for i in range(STEPS)]
    return max(float(((own - expected[b, s]).norm(dim=1) / expected[b, s].norm(dim=1)).max()) for own, b, s in pairs)


def errors_of(cases, groups):
    """By configuration and chunk."""
    errors, alone = {}, make_groups(next(iter(cases)).layout(1), groups.device)
    for config, chunks in cases.items():
        weights, expected = training_logits(config, alone)
        model = model_with(weights, config, groups)
        errors |= {(config.model, config.residual, chunk): worst_error(model, expected, chunk) for chunk in chunks}
    return errors


def errors_with_growing_caches(cases):
    decoder_module.SLOTS_AT_A_TIME, cached_attention._MASKED_QUERIES = 5, 4  # so that these few tokens cross them
    with join_ranks(next(iter(cases)), None) as groups:
        return errors_of(cases, groups)


def assert_all_within(by_rank, tolerance):
    assert not {case: error for errors in by_rank for case, error in errors.items() if not error <= tolerance}


def test_chunks_and_cached_steps_give_the_training_logits():
    cases = {
        HYBRID: [6, 1000],
        K3: [6],
        "model.attention=[swa] model.swa.window=7 model.layers=2": [3, 12, 1000],
        f"{HYBRID} model.mla.rope=true model.kda.conv_size=1 model.tie_embeddings=true residual=full": [21],
        "model.layers=1 model.moe.experts=0 model.qk_norm=false model.kv_heads=1 residual=prenorm": [1],
    }
    cases = {small_config(overrides): chunks for overrides, chunks in cases.items()}
    assert_all_within(run_ranks(1, errors_with_growing_caches, cases), 1e-5)


def fused_error():
    config = small_config("model.layers=1 model.moe.experts=0 residual.block_size=2")
    with join_ranks(config, 1) as groups:
        weights, expected = training_logits(config, groups)
        model = model_with(weights, replace(config, residual=replace(config.residual, kernels="triton")), groups)
        decoder = Decoder(model, [TOKENS[0, :2].tolist()])
        found = torch.cat([decoder.prefill(8), decoder.step(TOKENS[:1, 2])])
        return model.stage.scheme.kernels.name, float((found - expected[0, 1:3]).norm() / found.norm())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_two_phase_read_runs_on_the_fused_kernels():
    ((kernels, error),) = run_ranks(1, fused_error)
    assert kernels == "triton"
    assert error <= 1e-5


def replayed_errors(cases):
    decoder_module.graph_pool = SimulatedPool
    with join_ranks(next(iter(cases)), None) as groups:
        errors = errors_of(cases, groups)
        experts.grouped_product_waits = lambda *_: True  # as on some GPUs
        errors["every expert"] = max(errors_of(dict([next(iter(cases.items()))]), groups).values())
    assert SimulatedPool.replays == len(errors) * (STEPS - 1)
    return errors


@pytest.mark.parametrize("world", [1, 2])
def test_a_step_never_waits_for_the_device_and_can_be_replayed(world):
    """With one rank, under every residual scheme."""
    cases = {small_config(f"{HYBRID} model.mla.rope=true"): [21]}
    if world == 2:
        cases[small_config(K3)] = [21]
    for config in map(small_config, OTHER_SCHEMES if world == 1 else []):
        cases[replace(config, model=replace(config.model, layers=2))] = [30]
    assert_all_within(run_ranks(world, replayed_errors, cases), 1e-5)


def peak_block_bytes(model, tokens, chunk):
    """Over a prefill: the most memory that is still alive, of all that ever was a block or a partial sum."""
    scheme, storages, peak = model.stage.scheme, weakref.WeakSet(), 0
    advance = type(scheme).advance

    def watched(state, segment, run):
        nonlocal peak
        state = advance(scheme, state, segment, run)
        storages.update(tensor.untyped_storage() for tensor in (*state.blocks.values(), *state.live))
        peak = max(peak, sum(storage.nbytes() for storage in storages))
        return state

    scheme.advance = watched
    Decoder(model, [[1] * tokens]).prefill(chunk)
    return peak


def on_four_ranks(config):
    memory = {}
    with join_ranks(config, None) as groups:
        errors = errors_of({config: [33]}, groups)
        for tp in (1, 2, 4):
            model = Model(config, groups if tp == 4 else make_groups(layout_for(config.model, 4, tp), groups.device))
            for shard in model.shards():
                shard.values.fill_(0.01)
            memory[tp] = [peak_block_bytes(model, *sizes) for sizes in [(8, 32), (32, 32), (32, 8)]]
        caches = Decoder(model, [[1], [2, 3]]).caches
    held = [caches[0].state, caches[0].tail, caches[2].slots, caches[4].slots, model.stage.sublayers["5"].down]
    return errors, memory, [tuple(tensor.shape) for tensor in held]


def test_sharded_prefill_gives_the_training_logits_and_divides_the_block_memory():
    """Neither a chunk's 33 rows nor a step's 3 divide by the ranks, and in a step the last has only padding."""
    token = 4 * 32 * 4  # the embedding and three blocks, in float32
    config = small_config(f"{HYBRID} model.kv_heads=4 residual.block_size=2")
    for errors, memory, shapes in run_ranks(4, on_four_ranks, config):
        assert_all_within([errors], 1e-5)
        assert memory == {tp: [tokens * token // tp for tokens in (8, 32, 8)] for tp in (1, 2, 4)}
        # A rank has one head of width 10 and two experts. MLA keeps a latent of 12 and a shared key of 6.
        assert shapes == [(2, 1, 10, 10), (2, 3, 30), (2, 1, 512, 18), (2, 1, 512, 20), (2, 32, 24)]
