"""Runs `python WORDS` on a CPU, for a checkout of Megatron-LM: python megatron_lm_on_cpu.py CHECKOUT DUMP WORDS

The last rank writes the tokens and the losses of its last microbatch to DUMP.
"""

import multiprocessing
import runpy
import sys
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import typing_extensions

checkout, dump, *words = sys.argv[1:]
sys.path.insert(0, checkout)
typing.override = typing_extensions.override  # newer releases expect Python 3.12
sys.modules.update(dict.fromkeys(["deepspeed", "transformers", "wandb", "fla"]))  # optional, and slow to import

# These compile kernels when they are imported.
mamba = ["ssd_bmm", "ssd_chunk_scan", "ssd_combined", "ssd_state_passing", "ssd_chunk_state", "batch_invariant_decode"]
for name in [
    "transformer.custom_layers.batch_invariant_kernels",
    "transformer.moe.ops.paged_stash",
    *(f"ssm.ops{package}.{each}" for package in ("", ".mamba2") for each in mamba),
    *(f"ssm.ops{package}.causal_conv1d_varlen" for package in ("", ".common")),
]:
    if Path(checkout, "megatron/core", name.replace(".", "/") + ".py").exists():
        sys.modules[f"megatron.core.{name}"] = MagicMock(is_batch_invariant_mode_enabled=lambda: False)
if Path(checkout, "megatron/training/models").is_dir():
    import megatron.core  # noqa: F401

runpy.run_path(str(Path(__file__).parents[1] / "examples/megatron/on_cpu.py"))["pretend_to_have_a_gpu"]()
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=10, minor=0, total_memory=1 << 30, name="cpu")
torch.cuda.get_device_capability = lambda *_: (10, 0)
torch.cuda.set_rng_state = lambda *_, **__: None
for name in (
    "memory_allocated",
    "max_memory_allocated",
    "memory_reserved",
    "max_memory_reserved",
    "device_memory_used",
):
    setattr(torch.cuda, name, lambda *_, **__: 0)

from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.pipeline_parallel import schedules  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.training import initialize, training  # noqa: E402


class TorchWithOneGpu:
    def __getattr__(self, name):
        answers = {"is_available": lambda: True, "device_count": lambda: 1, "set_device": lambda *_: None}
        return SimpleNamespace(**vars(torch.cuda) | answers) if name == "cuda" else getattr(torch, name)


def dumping(model, tokens, *arguments, forward=GPTModel.forward, **keywords):
    losses = forward(model, tokens, *arguments, **keywords)
    if model.pre_process and model.post_process and not model.training:
        torch.save({"tokens": tokens, "labels": keywords["labels"], "losses": losses}, dump)
    return losses


initialize.torch = TorchWithOneGpu()
initialize._compile_dependencies = lambda: None
initialize.inprocess_restart = SimpleNamespace(maybe_force_nccl_backend_init=lambda *_: None)
training.set_jit_fusion_options = lambda *_, **__: None
schedules.deallocate_output_tensor = lambda *_, **__: None  # gloo reads a sent buffer later than NCCL does
schedules.custom_backward = torch.autograd.backward
moe_utils.te_general_gemm = None
multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")  # which keeps these patches
GPTModel.forward = dumping
if words[0] == "-m":
    sys.argv = words[1:]
    runpy.run_module(words[1], run_name="__main__", alter_sys=True)
else:
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")
