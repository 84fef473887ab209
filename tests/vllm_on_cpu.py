"""Runs exports in vLLM's own code, with PyTorch in the place of the kernels that it compiles.

`python vllm_on_cpu.py JOBS.json` runs in the environment of `make .venv/engines/installed`. vLLM reads the config,
chooses and builds the model, fuses its layers, and loads the weights. What is simulated is in this file: softmax
attention with its cache, the experts' GEMMs and KDA's recurrence, each from the settings and weights that vLLM gave it.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock, patch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_PLUGINS": "attnres", "VLLM_NO_USAGE_STATS": "1"}

import torch
import vllm.triton_utils
from torch.nn.functional import conv1d, normalize, pad, silu, softplus
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo
from vllm.models.kimi_k3.nvidia import model as kimi
from vllm.plugins import load_general_plugins

from simulated_kernels import attend, cached, run_engine


def attention(self, query, key, value):
    query, key, value = (part.view(len(part), -1, self.head_size) for part in (query, key, value))
    assert (query.shape[1], key.shape[1]) == (self.num_heads, self.num_kv_heads)
    return attend(query, *cached(self, key, value), self.impl.scale, self.sliding_window).flatten(1)


def latent_attention(self, query, latent, shared_key, output_shape):
    latent, shared_key = cached(self, latent, shared_key)
    up = self.kv_b_proj.weight.view(self.num_heads, -1, self.kv_lora_rank)
    key, value = torch.einsum("sr,ndr->snd", latent, up).split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
    key = torch.cat([key, shared_key.expand(-1, self.num_heads, -1)], dim=-1)
    return attend(query, key, value, self.scale).reshape(output_shape)


def experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **unused):
    assert activation.value == "silu"
    gate, up = torch.einsum("th,tkfh->tkf", hidden_states, w1[topk_ids.long()]).chunk(2, dim=-1)
    output.copy_(torch.einsum("tkf,tkhf,tk->th", silu(gate) * up, w2[topk_ids.long()], topk_weights))


def delta_rule(self, mixed_qkv, g1, g2, beta, core_attn_out):
    """It goes through the whole sequence again for each new token."""
    mixed, decay, beta = cached(self, mixed_qkv, g1[0], beta[0])
    mixed = silu(conv1d(pad(mixed.T, (self.conv_size - 1, 0)), self.conv1d.weight, groups=mixed.shape[1])).T
    q, k, v = mixed.view(len(mixed), 3, -1, self.head_dim).unbind(1)
    q, k = (normalize(torch.cat([x, torch.full_like(x[..., :1], 1e-3)], -1), dim=-1)[..., :-1] for x in (q, k))
    rate, decay = self.A_log.exp()[:, None], decay + self.dt_bias.view(-1, self.head_dim)
    decay = self.gate_lower_bound * (rate * decay).sigmoid() if self.gate_lower_bound else -rate * softplus(decay)
    state, outputs = torch.zeros(q.shape[1], self.head_dim, self.head_dim), []
    for t in range(len(q)):
        state = state * decay[t].exp()[..., None]
        miss = v[t] - torch.einsum("nk,nkv->nv", k[t], state)
        state = state + torch.einsum("n,nk,nv->nkv", beta[t].sigmoid(), k[t], miss)
        outputs.append(torch.einsum("nk,nkv->nv", q[t], state) * self.head_dim**-0.5)
    core_attn_out.copy_(self.o_norm.forward_native(torch.stack(outputs[-len(mixed_qkv) :])[None], g2))


def simulate_kernels():
    torch.accelerator.empty_cache = lambda: None
    Attention.forward = attention
    MLAAttention.forward = latent_attention
    MLAAttention.process_weights_after_loading = lambda self, *dtype: None
    CPUUnquantizedExperts.apply = experts
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: True)  # only its GPU kernels have SiTU
    KimiGatedDeltaNetAttention._forward = delta_rule
    # Its Kimi class asks for these while it is built.
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    kimi.maybe_init_gemm_rs_ar = lambda *arguments: False
    # vLLM would inspect each class in a new process, which takes as long as this one's start.
    _LazyRegisteredModel.inspect_model_cls = lambda self: _ModelInfo.from_model_cls(self.load_model_cls())


def load(folder, world):
    arguments = EngineArgs(
        folder,
        trust_remote_code=True,
        dtype="float32",
        enforce_eager=True,
        tensor_parallel_size=world,
        enable_prefix_caching=False,
        compilation_config={"custom_ops": ["none"]},
    )
    with patch.object(vllm.triton_utils, "HAS_TRITON", True):
        config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = Path(os.environ.get("STORE") or tempfile.mkdtemp(), "store")
            init_distributed_environment(world, int(os.environ.get("RANK", 0)), f"file://{store}", 0, "gloo")
            initialize_model_parallel(world)
        model = get_model_loader(config.load_config).load_model(config, config.model_config)

    def step(ids, positions):
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(ids)):
            return model.compute_logits(model(ids, positions))

    return model, step


if __name__ == "__main__":
    simulate_kernels()
    load_general_plugins()
    run_engine(load, json.loads(Path(sys.argv[1]).read_text()))
