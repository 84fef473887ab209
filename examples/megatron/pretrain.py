"""Pretrains megatron-core's own GPTModel with cached Block AttnRes, on the bytes of a text file.

torchrun --nproc-per-node 2 examples/megatron/pretrain.py --pp 2 --vpp 2 --save runs/megatron

All but the three lines marked `AttnRes` is ordinary megatron-core. The same command again trains those weights on.
"""

import argparse
import os
import textwrap
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    from on_cpu import pretend_to_have_a_gpu

    pretend_to_have_a_gpu()

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

from attnres_train.megatron import add_attnres, get_forward_backward_func, with_query_rate  # noqa: E402

POSITIONS, MICRO_BATCH, MICROBATCHES = 64, 2, 4


def build_chunk(config: TransformerConfig, chunk: int | None, uses_te: bool, block_size: int) -> Any:
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, uses_te, config.normalization, vp_stage=chunk),
        vocab_size=256,
        max_sequence_length=POSITIONS,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        position_embedding_type="rope",
        vp_stage=chunk,
    ).cuda()
    model = add_attnres(model, block_size)  # AttnRes
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def microbatches(text: bytes, seed: int) -> Iterator[torch.Tensor]:
    windows = torch.tensor(list(text)).unfold(0, POSITIONS + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield windows[torch.randint(len(windows), (MICRO_BATCH,), generator=generator)].cuda()


def forward_step(data: Iterator[torch.Tensor], model: Any) -> Any:
    batch = next(data)
    hidden = torch.ones(1, 1, POSITIONS, POSITIONS, dtype=torch.bool, device=batch.device).triu(1)
    return model(batch[:, :-1], None, hidden, labels=batch[:, 1:]), lambda loss: (loss.mean(), loss.mean().item())


def weights_of(chunks: list[Any]) -> dict[str, Any]:
    return {f"chunk{number}": chunk.module.sharded_state_dict() for number, chunk in enumerate(chunks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"steps": 20, "layers": 4, "block-size": 2, "tp": 1, "pp": 1, "vpp": None}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--text", type=Path, default=textwrap.__file__)
    parser.add_argument("--te", action="store_true", help="use Transformer Engine's layers")
    parser.add_argument("--save", type=Path, help="a folder for checkpoints of the weights")
    args = parser.parse_args()

    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    parallel_state.initialize_model_parallel(args.tp, args.pp, args.vpp)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=args.layers,
        hidden_size=64,
        num_attention_heads=4,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        virtual_pipeline_model_parallel_size=args.vpp,
        pipeline_dtype=torch.float32,
        batch_p2p_comm=not args.vpp,
        overlap_p2p_comm=bool(args.vpp),
        finalize_model_grads_func=finalize_model_grads,
    )
    numbers = range(args.vpp) if args.vpp else [None]
    chunks = [build_chunk(config, number, args.te, args.block_size) for number in numbers]
    saved = sorted(path.parent for path in args.save.glob("step_*/metadata.json")) if args.save else []
    done = int(saved[-1].name.removeprefix("step_")) if saved else 0
    if saved:
        loaded = dist_checkpointing.load(weights_of(chunks), str(saved[-1]))
        for number, chunk in enumerate(chunks):
            chunk.module.load_state_dict(loaded[f"chunk{number}"])
    settings = OptimizerConfig(lr=3e-3, clip_grad=1.0)
    optimizer = get_megatron_optimizer(settings, chunks, with_query_rate(settings))  # AttnRes
    seed = done * dist.get_world_size() + parallel_state.get_data_parallel_rank()
    run_schedule = partial(
        get_forward_backward_func(),  # AttnRes
        forward_step_func=forward_step,
        data_iterator=[microbatches(args.text.read_bytes(), seed) for _ in chunks],
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=POSITIONS,
        micro_batch_size=MICRO_BATCH,
    )
    for step in range(done + 1, done + args.steps + 1):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        losses = run_schedule()
        _, grad_norm, _ = optimizer.step()
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step}: loss {sum(losses) / len(losses):.3f}, grad norm {grad_norm:.3f}", flush=True)
    if args.save:
        (folder := args.save / f"step_{done + args.steps:08d}").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(weights_of(chunks), str(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
