"""vLLM's entry point for the models with KDA that its Kimi class cannot run. It imports nothing else of ours."""

ARCHITECTURE = "AttnResHybridForCausalLM"


def register() -> None:
    """vLLM calls this in each of its processes. The class is named, so that its import waits until it is needed."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")
