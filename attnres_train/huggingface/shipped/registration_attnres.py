"""Enters this model in the tables in which transformers and PEFT look up their own."""

import sys

from transformers import conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .configuration_attnres import AttnResConfig


def register() -> None:
    name = AttnResConfig.model_type
    # Files have each expert's matrices, and the model stacks them. Saving undoes that.
    gate, down, up = (f"moe.experts.*.w{number}.weight" for number in (1, 2, 3))
    stacking = [
        WeightConverter([gate, up], "moe.experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter([down], "moe.experts.down_proj", [MergeModulelist(dim=0)]),
    ]
    conversion_mapping.register_checkpoint_conversion_mapping(name, stacking, overwrite=True)

    # With label smoothing, Trainer shifts the labels only for a class that it finds here.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name] = "AttnResForCausalLM"

    # LoRA on `all-linear` reaches stacked experts only in the models of this table. PEFT copies it when imported.
    for module in (conversion_mapping, sys.modules.get("peft.utils.transformers_weight_conversion")):
        getattr(module, "_MODEL_TO_CONVERSION_PATTERN", {})[name] = "qwen2_moe"
