"""Lets megatron-core run on a CPU, for trials and tests. It asks for a GPU in places that need none."""

from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch


def pretend_to_have_a_gpu() -> None:
    """Call it before megatron-core is imported."""
    torch.compiler.set_stance("force_eager")
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None, record_event=lambda: stream)
    answers = {
        **dict.fromkeys(["synchronize", "manual_seed", "_lazy_call", "is_current_stream_capturing"]),
        **dict.fromkeys(["Stream", "current_stream", "default_stream"], stream),
        "current_device": "cpu",
        "stream": nullcontext(),
        "get_rng_state": torch.get_rng_state(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    for name in ("zeros", "ones", "empty", "tensor", "full", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *given: type_of(self, *given) if given else type_of(self).replace(".", ".cuda.")
    torch.Tensor.cuda = lambda self, *_, **__: self
    exchange = torch.distributed.all_to_all_single
    torch.distributed.all_to_all_single = lambda *given, **sizes: exchange(*given, **_as_lists(sizes))

    from megatron.core.models.common.embeddings import rotary_pos_embedding

    rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})


def _as_lists(keywords: dict[str, Any]) -> dict[str, Any]:
    """The MoE converts its sizes only when it fetches them from a GPU."""
    return {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in keywords.items()}


def _on_cpu(factory: Any) -> Any:
    @wraps(factory)
    def make(*arguments: Any, **keywords: Any) -> Any:
        return factory(*arguments, **keywords | ({"device": "cpu"} if keywords.get("device") == "cuda" else {}))

    return make
