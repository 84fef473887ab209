"""The residual path alone, forward and backward: adds, depth reads and pre-norms around sublayers that do nothing.

Ours runs through the product's own schemes. Each peer is called through its public function, with the adds, stacks
and norms that it leaves to its caller. Shapes: T tokens, D width, L sublayers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_train.kernels.choice import choose_kernels
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.loading import load_config
from attnres_train.residual.scheme import scheme_for
from attnres_train.residual.schemes.block import BlockAttnRes
from benchmarks.speed.clock import measure

EPS = 1e-5


class Case(NamedTuple):
    width: int
    tokens: int
    sublayers: int
    block_size: int  # 1 is Full AttnRes

    @property
    def scheme(self) -> str:
        return "block" if self.block_size > 1 else "full"

    def __str__(self) -> str:
        return f"d={self.width} T={self.tokens} L={self.sublayers} S={self.block_size}"


class Leaves(NamedTuple):
    embedding: Tensor  # [T, D]
    queries: list[Tensor]  # L + 1 of [D]
    key_gains: list[Tensor]
    gains: list[Tensor]


Sublayer = Callable[[Tensor], Tensor]
Path = Callable[[Sublayer], Tensor]  # gives the head's input
Read = Callable[
    [list[Tensor], Tensor, Tensor, Tensor], Tensor
]  # (sources, query, key gain, gain) -> a sublayer's input


def time_path(device: torch.device, arm: str, case: Case) -> dict[str, Any]:
    set_compiler(inductor if device.type == "cuda" else None)
    return measure(make_step(arm, case, device), device, repeats=9 if device.type == "cuda" else 1)


def make_step(arm: str, case: Case, device: torch.device) -> Callable[[], object]:
    leaves = draw(case, device)
    path, gradient = ARMS[arm](case, leaves), torch.randn_like(leaves.embedding)
    inputs = [leaves.embedding, *(vector for vectors in leaves[1:] for vector in vectors)]

    def step() -> object:
        kept: list[Tensor] = []  # as a sublayer's first product keeps its input

        def sublayer(rows: Tensor) -> Tensor:
            kept.append(rows.detach())
            return rows.view_as(rows)

        return torch.autograd.grad(path(sublayer), inputs, gradient, allow_unused=True)

    return step


def draw(case: Case, device: torch.device) -> Leaves:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16  # the interpreter has no bf16
    torch.manual_seed(0)

    def leaf(*shape: int, mean: float = 0, std: float = 0.02) -> Tensor:
        return torch.nn.Parameter((mean + std * torch.randn(shape, device=device)).to(dtype))

    vectors = ([leaf(case.width, mean=mean) for _ in range(case.sublayers + 1)] for mean in (0, 1, 1))
    return Leaves(leaf(case.tokens, case.width, std=1), *vectors)


def _ours(name: str, case: Case, leaves: Leaves, paths: FastPaths = frozenset()) -> Path:
    sizes = f"model.layers={case.sublayers // 2} model.hidden={case.width} model.norm_eps={EPS}"
    config = load_config([*sizes.split(), f"residual={name}", f"residual.block_size={case.block_size}"])
    scheme = scheme_for(config.residual, config.model)
    for key, vectors in zip(("depth_query", "depth_key_norm", "norm"), leaves[1:], strict=True):
        scheme.built.update({f"{read}/{key}": vector for read, vector in enumerate(vectors)})
    if isinstance(scheme, BlockAttnRes):
        scheme.kernels = choose_kernels("triton", leaves.embedding.device, leaves.embedding.dtype, paths)

    def path(sublayer: Sublayer) -> Tensor:
        state = scheme.start(leaves.embedding)
        for segment in scheme.segments(range(case.sublayers)):
            state = scheme.advance(state, segment, lambda _, rows: sublayer(rows))
        return scheme.finish(state)

    return path


def _one_call_a_read(read: Read, case: Case, leaves: Leaves) -> Path:
    def path(sublayer: Sublayer) -> Tensor:
        sources, (*inner, last) = [leaves.embedding], zip(*leaves[1:], strict=True)
        for index, vectors in enumerate(inner):
            output = sublayer(read(list(sources), *vectors))
            sources.append(sources.pop() + output if index % case.block_size else output)
        return read(sources, *last)

    return path


def _norm(rows: Tensor, gain: Tensor) -> Tensor:
    return rms_norm(rows, rows.shape[-1:], gain, EPS)


def _equation(case: Case, leaves: Leaves) -> Path:
    def read(sources: list[Tensor], query: Tensor, key_gain: Tensor, gain: Tensor) -> Tensor:
        values = torch.stack(sources)
        return _norm(((_norm(values, key_gain) @ query).softmax(0).unsqueeze(-1) * values).sum(0), gain)

    return _one_call_a_read(read, case, leaves)


def _fla(case: Case, leaves: Leaves) -> Path:
    from fla.ops.attnres import fused_attnres

    return _one_call_a_read(lambda sources, query, *gains: fused_attnres(query, sources, *gains, EPS), case, leaves)


def _liger(case: Case, leaves: Leaves) -> Path:
    from liger_kernel.ops.attn_res import LigerAttnResFunction

    def read(sources: list[Tensor], query: Tensor, key_gain: Tensor, gain: Tensor) -> Tensor:
        return _norm(LigerAttnResFunction.apply(torch.stack(sources), query, key_gain, EPS), gain)

    return _one_call_a_read(read, case, leaves)


def _fast_attnres(case: Case, leaves: Leaves) -> Path:
    from attnres import attnres

    def read(sources: list[Tensor], query: Tensor, key_gain: Tensor, gain: Tensor) -> Tensor:
        return _norm(attnres(sources, query * key_gain, eps=EPS), gain)

    return _one_call_a_read(read, case, leaves)


def _flash_attn_res(case: Case, leaves: Leaves) -> Path:
    from flash_attn_res.ops.phase_1 import phase_1_batched_attention_triton_op as phase_1
    from flash_attn_res.ops.phase_2 import phase_2_online_softmax_merge_triton_op as phase_2

    def path(sublayer: Sublayer) -> Tensor:
        blocks, queries = [leaves.embedding[None]], torch.stack(leaves.queries) * torch.stack(leaves.key_gains)
        for start in range(0, case.sublayers, case.block_size):
            own = queries[start : min(start + case.block_size, case.sublayers)]
            total = None
            for index, (query, mix, lse) in enumerate(zip(own, *phase_1(torch.stack(blocks), own, EPS), strict=True)):
                read = mix if total is None else phase_2(total, query, mix, lse, EPS)
                output = sublayer(_norm(read.squeeze(0), leaves.gains[start + index]))[None]
                total = output if total is None else total + output
            assert total is not None
            blocks.append(total)
        return _norm(phase_1(torch.stack(blocks), queries[-1:], EPS)[0].view_as(leaves.embedding), leaves.gains[-1])

    return path


PEERS = {"fla": _fla, "liger": _liger, "flash-attn-res": _flash_attn_res, "fast-attnres": _fast_attnres}
ARMS: dict[str, Callable[[Case, Leaves], Path]] = {
    "prenorm": lambda case, leaves: _ours("prenorm", case, leaves),
    "ours": lambda case, leaves: _ours(case.scheme, case, leaves),
    "unpadded": lambda case, leaves: _ours(case.scheme, case, leaves, frozenset({"unpadded_read"})),
    "equation": _equation,
    **PEERS,
}
