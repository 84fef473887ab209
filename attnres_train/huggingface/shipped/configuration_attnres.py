"""The configuration of a model that attnres-train exported. Its keys are those of config.json."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

# transformers takes this key for the name of the weights' file. As no file has such a name, classes that know
# nothing of the depth weights stop and print the text, where they would otherwise load the rest and run.
GUARD = "transformers_weights"


class AttnResConfig(PreTrainedConfig):  # type: ignore[misc]
    """Takes its attributes from config.json, without defaults."""

    model_type = "attnres"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values"]
    attribute_map: ClassVar = {"num_experts_per_tok": "num_experts_per_token"}  # SGLang knows only the first

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, rest = super().get_config_dict(*args, **kwargs)
        # A folder in Kimi Linear's convention names that model's class, and TRL would load it by this name.
        if settings.get("architectures") == ["KimiLinearForCausalLM"]:
            settings["architectures"] = ["AttnResForCausalLM"]
        return settings | {"model_type": cls.model_type}, rest

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("guard" if name == GUARD else name, value)

    def to_dict(self) -> dict[str, Any]:
        """A folder that is saved again stays guarded."""
        return {GUARD if name == "guard" else name: value for name, value in super().to_dict().items()}

    def attention_kind(self, layer: int) -> str:
        if self.layer_types[layer] != "full_attention":
            return {"linear_attention": "kda", "sliding_attention": "swa"}[self.layer_types[layer]]
        return "gqa" if layer + 1 in getattr(self, "gqa_config", {}).get("layers", ()) else "mla"

    def latent_rank(self) -> int:
        """The second key hides MLA from vLLM, whose kernels for it take only some sizes."""
        return int(getattr(self, "kv_lora_rank", None) or self.mla_latent_rank)

    def sublayers_per_block(self) -> int | None:
        """None for plain residuals."""
        layers = getattr(self, "attn_res_block_size", None)
        return 2 * layers if layers else getattr(self, "attn_res_block_sublayers", None)

    def pre_norm_eps(self, read: int) -> float:
        """A model that began as PreNorm divides it by the square of the read's number of sources."""
        size = self.sublayers_per_block()
        sources = 1 + -(-read // size) if size and getattr(self, "attn_res_like_sum", False) else 1
        return float(self.rms_norm_eps / sources**2)
