"""AttnRes on megatron-core's own GPTModel, DDP and schedules, against our own model's equations in float64."""

import io
import runpy
from contextlib import nullcontext
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import reference
from ranks import run_ranks
from small import assert_close, noise, random_batch, small_config
from turns import only

ON_CPU = Path(__file__).parents[2] / "examples" / "megatron" / "on_cpu.py"
OURS = (
    "model.layers=8 model.heads=4 model.kv_heads=2 model.head_dim=8 model.qk_norm=false model.vocab_size=64 "
    "train.global_batch=8 model.moe.balance_weight=0 model.moe.shared_experts=0 model.moe.dense_layers=0"
)
DENSE, MOE = "model.moe.experts=0", "model.moe.experts=4"
INTERLEAVED = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2, "batch_p2p_comm": False}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SPLIT = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
# ranks, our keys, megatron-core's options
CASES = {
    "one process": (1, DENSE, {}),
    "1f1b": (4, DENSE, {"pipeline_model_parallel_size": 4, "deallocate_pipeline_outputs": True}),
    "overlapped": (2, DENSE, INTERLEAVED | {"virtual_pipeline_model_parallel_size": 4, "overlap_p2p_comm": True}),
    "full attnres": (
        4,
        f"{DENSE} residual.block_size=1",
        INTERLEAVED | {"pipeline_model_parallel_size": 4, "batch_p2p_comm": True},
    ),
    "recomputed": (2, MOE, INTERLEAVED | RECOMPUTED | {"microbatch_group_size_per_vp_stage": 4}),
    "partly recomputed": (
        2,
        f"{DENSE} residual.block_size=4",
        RECOMPUTED | {"pipeline_model_parallel_size": 2, "recompute_method": "block", "recompute_num_layers": 3},
    ),
    "tp, ep and pp": (4, MOE, INTERLEAVED | SPLIT | {"expert_model_parallel_size": 2}),
    "tp and dp": (4, DENSE, SPLIT | {"recompute_granularity": "selective", "recompute_modules": ["mlp", "core_attn"]}),
    "stages without layers": (
        4,
        DENSE,
        {"pipeline_model_parallel_size": 4, "pipeline_model_parallel_layout": "E|ttttt|ttt|L"},
    ),
    "lengths exchanged": (4, MOE, INTERLEAVED | {"pipeline_model_parallel_size": 4, "variable_seq_lengths": True}),
}


class Norm(torch.nn.RMSNorm):
    """megatron-core's wrapper of torch's refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


def start(ours, options):
    """Inside a rank: megatron-core's configuration for our model, and its groups."""
    runpy.run_path(str(ON_CPU))["pretend_to_have_a_gpu"]()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # 0.16.1 leaves it undefined without Transformer Engine
    tensor_parallel.random._lazy_call = torch.cuda._lazy_call  # the server of the ranks has imported it already
    model, moe = ours.model, ours.model.moe
    experts = {
        "num_moe_experts": moe.experts,
        "moe_ffn_hidden_size": moe.expert_hidden,
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": moe.route_scale,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "expert_tensor_parallel_size": 1,
    }
    config = TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.mlp_hidden,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        **(experts if moe.experts else {}) | options,
    )
    dist.init_process_group("gloo")
    sizes = ("tensor", "pipeline", "virtual_pipeline", "expert")
    parallel_state.initialize_model_parallel(
        **{f"{size}_model_parallel_size": getattr(config, f"{size}_model_parallel_size") for size in sizes},
        expert_tensor_parallel_size=1,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return config


def gpt_chunks(ours, config):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    count = config.virtual_pipeline_model_parallel_size
    for number in range(count) if count else [None]:
        spec = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=number)
        spec.layer_norm = Norm
        for layer in spec.layer_specs:
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
        yield GPTModel(
            config,
            spec,
            ours.model.vocab_size,
            ours.train.seq_len,
            pre_process=parallel_state.is_pipeline_first_stage(False, number),
            post_process=parallel_state.is_pipeline_last_stage(False, number),
            position_embedding_type="rope",
            vp_stage=number,
        )


@cache
def whole_model(ours):
    """Our weights by name, and their gradients. As bytes, or each tensor would take a file descriptor."""
    from attnres_train.huggingface.names import entries

    shapes = {name: shape for entry in entries(ours.model, True, True) for name, shape in entry.parts.items()}
    state = {name: 0.2 * noise(name, shape) * ("bias" not in name) + ("norm" in name) for name, shape in shapes.items()}
    gradients = reference.loss_and_gradients(state, random_batch(ours), ours)[1]
    torch.save((reference.weights_in(state), gradients), file := io.BytesIO())
    return file.getvalue()


def own_part(tensors, ours, chunk, name):
    """Of our whole tensors, what megatron-core's parameter of this name holds on this rank."""
    from megatron.core import parallel_state as state

    def split(key, axis=0):
        return tensors[key].chunk(state.get_tensor_model_parallel_world_size(), axis)[
            state.get_tensor_model_parallel_rank()
        ]

    match name.removeprefix("decoder.").removesuffix(".weight").split("."):
        case ["embedding", _] | ["output_layer"]:
            return split("head" if "output" in name else "embedding")
        case ["final_layernorm"]:
            return tensors["output.norm"]
        case ["attnres", vector]:
            kind, _, read = vector.rpartition("_")
            return tensors[f"{ours.model.read_name(int(read))}.depth_{'query' if kind == 'query' else 'key_norm'}"]
        case ["layers", number, *rest]:
            layer = f"layers.{chunk.decoder.layers[int(number)].layer_number - 1}"
    match rest:
        case [norm]:
            return tensors[f"{layer}.{'mlp' if 'mlp' in norm else 'attention'}.norm"]
        case [_, "linear_qkv"]:
            parts = [split(f"{layer}.attention.{part}") for part in "qkv"]
            return torch.cat([part.unflatten(0, (len(parts[1]) // 8, -1)) for part in parts], 1).flatten(0, 1)
        case [_, "linear_proj" | "linear_fc2" as last]:
            return split(f"{layer}.{'mlp.down' if 'fc' in last else 'attention.out'}", 1)
        case [_, "linear_fc1"]:
            return torch.cat([split(f"{layer}.mlp.{part}") for part in ("gate", "up")])
        case [_, "router"]:
            return tensors[f"{layer}.mlp.router"]
        case [*_, local, last]:
            expert = (
                int(local) + state.get_expert_model_parallel_rank() * 4 // state.get_expert_model_parallel_world_size()
            )
            parts = ("gate", "up") if last == "linear_fc1" else ("down",)
            return torch.cat([tensors[f"{layer}.mlp.experts.{expert}.{part}"] for part in parts])
    raise AssertionError(name)


def converted(ours, config):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    from attnres_train.megatron import add_attnres

    chunks = [
        add_attnres(chunk, ours.residual.block_size, eps=ours.model.norm_eps) for chunk in gpt_chunks(ours, config)
    ]
    return [DistributedDataParallel(config, DistributedDataParallelConfig(), chunk) for chunk in chunks]


def run_schedule(ours, chunks, get_schedule, **options):
    from megatron.core import parallel_state

    batch = random_batch(ours)
    rows = range(parallel_state.get_data_parallel_rank(), 8, parallel_state.get_data_parallel_world_size())

    def forward_step(data, model):
        tokens, labels, _ = (part[row : row + 1] for row in [next(data)] for part in batch)
        hidden = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
        return model(tokens, None, hidden, labels=labels), lambda loss: (loss.mean(), loss.mean().item())

    iterators = [iter(rows) for _ in chunks]
    sizes = {"num_microbatches": len(rows), "seq_length": 16, "micro_batch_size": 1}
    return get_schedule()(forward_step_func=forward_step, data_iterator=iterators, model=chunks, **sizes, **options)


def check_a_step(ours, options, whole, save_to=None, load_from=None):
    """Returns the tensors that this rank has sent on for each microbatch, and where its chunks end."""
    config = start(ours, options)
    from megatron.core import dist_checkpointing
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from attnres_train.megatron import get_forward_backward_func, with_query_rate

    weights, gradients = torch.load(io.BytesIO(whole))
    chunks = converted(ours, config)
    named = [(each.module, *pair) for each in chunks for pair in each.module.named_parameters()]
    state = (
        {str(i): chunk.module.sharded_state_dict() for i, chunk in enumerate(chunks)} if save_to or load_from else {}
    )
    if load_from:
        for number, loaded in dist_checkpointing.load(state, load_from).items():
            if number in state:
                chunks[int(number)].module.load_state_dict(loaded)
    else:
        for chunk, name, parameter in named:
            parameter.data.copy_(own_part(weights, ours, chunk, name))
    if save_to:
        dist_checkpointing.save(state, save_to)
    settings = OptimizerConfig(optimizer="adam", lr=0.1, clip_grad=1e-3)
    optimizer = get_megatron_optimizer(settings, chunks, with_query_rate(settings))
    with torch.no_grad():
        evaluated = run_schedule(ours, chunks, get_forward_backward_func, forward_only=True)
    sent = []
    for chunk in chunks:
        if not chunk.module.post_process:
            chunk.register_forward_hook(lambda _, __, message: sent.append(message.numel()))
    assert run_schedule(ours, chunks, get_forward_backward_func) == pytest.approx(evaluated)
    for chunk, name, parameter in named:
        assert_close({name: parameter.main_grad}, {name: own_part(gradients, ours, chunk, name)}, 5e-5)
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
    assert float(optimizer.step()[1]) == pytest.approx(norm.item(), rel=5e-5)
    for chunk, name, parameter in named:
        if "attnres" in name and not name.endswith("_0"):  # the first read has one source
            moved = (parameter.double() - own_part(weights, ours, chunk, name)).abs().max().item()
            assert moved == pytest.approx(0.002 if "query" in name else 0.1, rel=0.5), name  # Adam's first step
    tokens = 8 * 16 // config.tensor_model_parallel_size
    return sum(sent) / (tokens * ours.model.hidden), [len(chunk.module.decoder.layers) for chunk in chunks]


def fewest_tensors(layers_by_rank, block_size):
    """A hop carries the partial sum, and each block that the receiving rank has neither made nor been sent."""
    stages = [(rank, layers) for chunk in zip(*layers_by_rank, strict=True) for rank, layers in enumerate(chunk)]
    held, depth, total = [0] * len(layers_by_rank), 0, 0
    for number, (rank, layers) in enumerate(stages):
        total += (
            1
            + depth // block_size
            - held[rank]
            + bool(depth % block_size and depth < 16)
            + (depth == 16 and bool(16 % block_size))
        ) * bool(number)
        depth += 2 * layers
        held[rank] = 1 + depth // block_size
    return total


@pytest.mark.parametrize("case", only(["one process", "1f1b", "recomputed", "tp, ep and pp"], CASES))
def test_gradients_and_their_norm_are_our_models_and_only_new_blocks_are_sent(case):
    world, keys, options = CASES[case]
    ours = small_config(f"{OURS} {keys}")
    ranks = options.get("pipeline_model_parallel_size", 1)
    outcomes = run_ranks(world, check_a_step, ours, options, whole_model(ours))
    sent, layers = zip(*outcomes[:: world // ranks], strict=True)
    assert sum(sent) == fewest_tensors(layers, ours.residual.block_size)


@pytest.mark.slow
def test_its_checkpoint_holds_the_queries_under_another_layout(tmp_path):
    ours = small_config(f"{OURS} {DENSE}")
    run_ranks(2, check_a_step, ours, INTERLEAVED, whole_model(ours), str(tmp_path))
    run_ranks(2, check_a_step, ours, SPLIT, whole_model(ours), None, str(tmp_path))


def check_refusals(ours):
    config = start(ours, INTERLEAVED | {"batch_p2p_comm": True})
    from megatron.core.pipeline_parallel import get_forward_backward_func as their_schedule

    from attnres_train.megatron import add_attnres, get_forward_backward_func

    chunks = converted(ours, config)
    is_old = metadata.version("megatron-core").startswith("0.16")
    with pytest.raises(ValueError, match="batch_p2p_comm=False") if is_old else nullcontext():
        run_schedule(ours, chunks, get_forward_backward_func)
    with pytest.raises(ValueError, match="already"):
        add_attnres(chunks[0].module, 2)
    with pytest.raises(ValueError, match="not a DistributedDataParallel"):
        add_attnres(chunks[0], 2)
    config.fp32_residual_connection = True
    with pytest.raises(ValueError, match="fp32_residual_connection=True"):
        add_attnres(next(gpt_chunks(ours, config)), 2)
    if dist.get_rank() == 0:  # the other would wait for its first message
        with pytest.raises(RuntimeError, match="get_forward_backward_func"):
            run_schedule(ours, chunks, their_schedule)


def test_what_cannot_work_is_refused_at_the_start():
    run_ranks(2, check_refusals, small_config(f"{OURS} {DENSE}"))
