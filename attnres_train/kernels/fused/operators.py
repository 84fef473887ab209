"""Registers the launches with torch, so that a compiler or a profiler sees each as one named operator."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def one_node(function: F) -> F:
    """Dynamo cannot follow gradients that are None, so it takes the function whole. AOTAutograd traces through it."""
    return cast(F, torch.compiler.allow_in_graph(function))


def operator(name: str, outputs: Callable[..., list[Tensor]], mutates: tuple[str, ...] = ()) -> Callable[[F], F]:
    """`outputs` takes the same arguments, and allocates the results without computing them."""

    def register(launch: F) -> F:
        @wraps(launch)
        def on_its_device(first: Tensor, *rest: Any) -> Any:
            with torch.cuda.device_of(first):  # Triton launches on the current one
                return launch(first, *rest)

        registered = torch.library.custom_op(f"attnres::{name}", on_its_device, mutates_args=mutates)
        registered.register_fake(outputs)
        return cast(F, registered)

    return register
