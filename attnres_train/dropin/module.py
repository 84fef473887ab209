"""Attention Residuals as a module of any PyTorch model."""

from typing import Any

import torch
from torch import Tensor, nn

from attnres_train.dropin.stream import Depth, Kernels, Stream
from attnres_train.query_rate import default_query_multiplier


class AttnRes(nn.Module):
    """Replaces `x = x + f(norm(x))` with `stream.write(f(stream.read(norm)))`.

    `sublayers` counts every attention and MLP. `block_size` of them are summed into one source, and 1 is Full AttnRes.
    `eps` is the key norm's. `like_sum` multiplies each read by its number of sources, so that a trained model starts
    as the same function. `kernels="auto"` is Triton's on a GPU.
    """

    def __init__(
        self,
        hidden: int,
        sublayers: int,
        block_size: int,
        eps: float = 1e-5,
        *,
        like_sum: bool = False,
        kernels: Kernels = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._depth = Depth(hidden, sublayers, block_size, eps, like_sum, kernels)
        self.queries = nn.Parameter(torch.empty(sublayers + 1, hidden, device=device, dtype=dtype))
        self.key_gains = nn.Parameter(torch.empty_like(self.queries))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Zero queries weigh all sources alike."""
        nn.init.zeros_(self.queries)
        nn.init.ones_(self.key_gains)

    def start(self, embedding: Tensor) -> Stream:
        """Begins a forward pass. The stream keeps the dtype of `embedding`, which is [..., hidden]."""
        return Stream._at(self._depth, 0, [embedding], self(embedding))

    def forward(self, embedding: Tensor) -> Tensor:
        """Returns the queries times their key gains: a tensor, on which ZeRO and FSDP can hang their hooks."""
        hidden = self._depth.hidden
        if embedding.shape[-1:] != (hidden,) or not embedding.is_floating_point():
            raise ValueError(
                f"start() got {embedding.dtype} of shape {list(embedding.shape)}, but takes the embedded tokens: "
                f"floating point, with hidden={hidden} as the last dimension."
            )
        return self.queries * self.key_gains

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self._depth).items())


def parameter_groups(
    model: nn.Module, query_lr: float | None = None, *, lr: float | None = None
) -> list[dict[str, Any]]:
    """Returns three groups for a torch optimizer: the model's own parameters, the queries, and the key gains.

    The last two have no weight decay. All learn at `lr`, except that the queries' rate is held at 0.002 or below.
    `query_lr` replaces that rule: a trained model needs a small rate for its new queries, or a warm-up.
    """
    if query_lr is None:
        if lr is None:
            raise TypeError("parameter_groups needs the optimizer's peak rate as lr=..., or query_lr=...")
        query_lr = lr * default_query_multiplier(lr)
    modules = [module for module in model.modules() if isinstance(module, AttnRes)]
    if not modules:
        raise ValueError(f"This {type(model).__name__} holds no AttnRes module. Call add_attnres on it first.")
    queries = [module.queries for module in modules]
    key_gains = [module.key_gains for module in modules]
    ours = set(map(id, queries + key_gains))
    rate = {} if lr is None else {"lr": lr}
    return [
        {"params": [parameter for parameter in model.parameters() if id(parameter) not in ours], **rate},
        {"params": queries, "lr": query_lr, "weight_decay": 0.0},
        {"params": key_gains, "weight_decay": 0.0, **rate},
    ]
