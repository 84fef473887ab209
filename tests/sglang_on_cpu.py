"""Runs exports in SGLang's own code, with PyTorch in the place of the kernels that it compiles.

`python sglang_on_cpu.py JOBS.json` runs in the environment of `make .venv/engines/installed`. SGLang reads the config,
chooses and builds the model, and loads the weights. Its GEMMs, norms and experts run on its own PyTorch paths. Softmax
attention with its cache is simulated here, and the libraries of its kernels are replaced by empty ones.
"""

import json
import os
import sys
import tempfile
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

import torch
import transformers.image_processing_utils  # noqa: F401 (it must see that there is no torchvision)

ABSENT = ("sgl_kernel", "torchvision")


class EmptyLibraries(MetaPathFinder, Loader):
    """Lets SGLang import what it has no use for here."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec, __version__="1.0")

    def exec_module(self, module):
        pass


sys.meta_path.append(EmptyLibraries())

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel  # noqa: E402
from sglang.srt.layers.radix_attention import RadixAttention  # noqa: E402
from sglang.srt.layers.rotary_embedding import factory  # noqa: E402
from sglang.srt.model_loader import get_model  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

from simulated_kernels import attend, cached, run_engine  # noqa: E402


def attention(self, query, key, value, forward_batch):
    """Its cache takes its sizes from the config, and not from the layer."""
    config = forward_batch
    key = key.view(len(key), config.get_num_kv_heads(1), config.head_dim)
    value = value.view(len(key), config.get_num_kv_heads(1), config.v_head_dim)
    query = query.view(len(key), self.tp_q_head_num, self.qk_head_dim)
    return attend(query, *cached(self, key, value), self.scaling).flatten(1)


def load(folder, world):
    arguments = ServerArgs(model_path=folder, trust_remote_code=True, dtype="float32", device="cpu")
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    config = ModelConfig.from_server_args(arguments)
    if not torch.distributed.is_initialized():
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel()
    model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))

    def step(ids, positions):
        return model._forward_hidden_states(ids, positions, config) @ model.lm_head.weight[: config.vocab_size].T

    return model, step


if __name__ == "__main__":
    RadixAttention.forward = attention
    torch.cuda.Stream = torch.cuda.Event = MagicMock  # its Kimi class asks for some while it is built
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])  # its CPU's takes only YaRN
    run_engine(load, json.loads(Path(sys.argv[1]).read_text()))
