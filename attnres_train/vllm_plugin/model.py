"""vLLM's transformers back end on an export's own code, with vLLM's KDA layers in the place of the folder's."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFuncCalculator,
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.transformers import TransformersMoEForCausalLM
from vllm.model_executor.models.transformers.base import Base
from vllm.model_executor.models.utils import maybe_prefix


class KDA(KimiGatedDeltaNetAttention):  # type: ignore[misc]
    """Takes the arguments of the folder's layer. vLLM puts all sequences into one row, and knows where they begin."""

    def __init__(self, config: Any, vllm_config: Any, prefix: str) -> None:
        super().__init__(config, vllm_config, prefix)
        self.o_norm.eps = config.rms_norm_eps  # which vLLM fixes at 1e-5

    def forward(self, hidden_states: Tensor, position_ids: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        return super().forward(hidden_states[0], position_ids[0])[None], None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Its input projections are one matrix, and its three convolutions one."""
        inputs = ["q", "k", "v", "g", "f_a", "b"] if self.use_full_rank_gate else ["q", "k", "v", "b", "f_a"]
        joined = {f"{name}_proj.weight": ("in_proj_qkvgfab.weight", part) for part, name in enumerate(inputs)}
        joined |= {f"{name}_conv1d.weight": ("conv1d.weight", part) for part, name in enumerate("qkv")}
        for name, tensor in weights:
            target, *part = joined.get(name, (name,))
            parameter: Any = self.get_parameter(target)
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader(parameter, tensor, *part)
            else:
                parameter.data.copy_(tensor)
            yield target


class AttnResHybridForCausalLM(TransformersMoEForCausalLM, HasInnerState, IsHybrid):  # type: ignore[misc]
    """The class that a folder names in `architectures`."""

    _only_layer: int | None = None

    def _decorate_for_torch_compile(self) -> None:
        """vLLM's KDA cannot be compiled. It runs under breakable CUDA graphs, as in vLLM's own models."""

    def replace_modules(self) -> None:
        for layer in self._layers_of_kda():
            self.model.layers[layer].self_attn = nn.Identity()
        if self.text_config.first_k_dense_replace < self.text_config.num_hidden_layers:
            super().replace_modules()
        else:
            self.moe_layers: list[nn.Module] = []
            self.num_moe_layers = 0
            Base.replace_modules(self)

    def _create_attention_instances(self, prefix: str = "") -> None:
        """The back end refuses a layer without softmax attention, so it is shown the others one at a time."""
        for layer in range(self.text_config.num_hidden_layers):
            if layer in self._layers_of_kda():
                name = maybe_prefix(prefix, f"model.layers.{layer}.self_attn")
                self.model.layers[layer].self_attn = KDA(self.text_config, self.vllm_config, name)
            else:
                self._only_layer = layer
                super()._create_attention_instances(prefix)
        self._only_layer = None

    def _pp_indices(self) -> Any:
        return super()._pp_indices() if self._only_layer is None else (self._only_layer, self._only_layer + 1)

    def _layers_of_kda(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.text_config.layer_types) if kind == "linear_attention"]

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        dtypes = vllm_config.model_config.dtype, vllm_config.cache_config.mamba_cache_dtype
        return MambaStateDtypeCalculator.kda_state_dtype(*dtypes)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        kda = vllm_config.model_config.hf_config.linear_attn_config
        speculation = vllm_config.speculative_config
        return MambaStateShapeCalculator.kda_state_shape(
            vllm_config.parallel_config.tensor_parallel_size,
            kda["num_heads"],
            kda["head_dim"],
            conv_kernel_size=kda["short_conv_kernel_size"],
            num_spec=speculation.num_speculative_tokens if speculation else 0,
        )

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.kda_state_copy_func()
