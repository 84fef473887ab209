"""Fixtures for the tests of Triton kernels."""

from functools import partial as bind

import numpy as np
import pytest
import torch
import triton

from attnres_train.kernels.fused import inputs as fused_inputs


@pytest.fixture
def bfloat16(monkeypatch: pytest.MonkeyPatch) -> None:
    """Teach the interpreter to multiply bfloat16 matrices, and to round to nearest as a GPU does."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast, tl = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl, triton.language

    def rounding_cast(builder: InterpreterBuilder, source: TensorHandle, to: tl.dtype) -> TensorHandle:
        if source.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if to.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(builder, source, to)

    def wide_dot(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, *rest: object) -> TensorHandle:
        return dot(builder, rounding_cast(builder, a, tl.float32), rounding_cast(builder, b, tl.float32), *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", wide_dot)
    monkeypatch.setattr(fused_inputs, "INTERPRETER_DTYPES", fused_inputs.GPU_DTYPES)


@pytest.fixture
def poisoned_memory(monkeypatch: pytest.MonkeyPatch) -> None:
    """What a kernel fails to write is NaN, and not an earlier right result."""

    def poisoned(empty, *args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch, "empty", bind(poisoned, torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: poisoned(new_empty, *args, **kwargs))
