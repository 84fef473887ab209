"""The `model` section of the configuration, and which kind each sublayer is."""

import pkgutil
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.config import targets
from attnres_train.config.typed import FrozenDict, Target
from attnres_train.kernels.limits import FP8_ALIGNMENT
from attnres_train.model import attention
from attnres_train.model.architecture import Architecture, require_multiple
from attnres_train.model.attention.spec import AttentionSpec
from attnres_train.model.mlp.spec import DenseSpec
from attnres_train.model.moe.config import MoEConfig
from attnres_train.model.moe.spec import MoESpec
from attnres_train.model.spec import SublayerSpec

# Each folder in attention/ is a kind, so a new one needs no registration.
ATTENTION_KINDS: dict[str, type[AttentionSpec]] = {
    folder.name: import_module(f"{attention.__name__}.{folder.name}.spec").SPEC
    for folder in pkgutil.iter_modules(attention.__path__)
    if folder.ispkg
}
KINDS: dict[str, type[SublayerSpec]] = {**ATTENTION_KINDS, "dense": DenseSpec, "moe": MoESpec}

_AttentionOptions: Any = make_dataclass(
    "AttentionOptions",
    [(name, kind.Options) for name, kind in ATTENTION_KINDS.items() if kind.Options],
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(_AttentionOptions, Architecture):  # type: ignore[misc]
    """The shared sizes, and a section such as `model.mla` for each kind of sublayer that has options."""

    moe: MoEConfig
    custom: dict[str, Target] = FrozenDict()  # noqa: RUF009
    """[Your own kinds of sublayer](api.md#a-kind-of-sublayer), for `model.attention` and `model.mlp`."""
    mlp: str = "dense"
    """The kind of the MLPs that have no experts: `dense`, or one of `model.custom`."""

    def __post_init__(self) -> None:
        require(self.attention, "model.attention=[] names no kind of attention. Set it to [gqa], say.")
        chosen = {f"attention[{i}]": kind for i, kind in enumerate(self.attention)}
        for key, kind in (chosen | {"last_attention": self.last_attention or self.attention[0]}).items():
            known = [*ATTENTION_KINDS, *self.custom]
            require(kind in known, f"model.{key}={kind} must be one of: {', '.join(known)}.")
        require(self.mlp in ("dense", *self.custom), f"model.mlp={self.mlp} must be dense, or a name in model.custom.")
        for name in self.custom:
            require(name not in KINDS, f"model.custom.{name} has the name of a built-in kind. Choose another.")
        require(
            self.backend == "te" or self.fp8 in (None, "current"),
            f"model.fp8={self.fp8} needs model.backend=te. Set that too, or model.fp8=current.",
        )
        for spec in self.specs:
            spec.check()

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(map(self.kind, range(self.sublayers)))

    @property
    def specs(self) -> list[SublayerSpec]:
        """One for each kind that the model has."""
        return list(map(self._spec_of, sorted(self.kinds)))

    @property
    def last_layer(self) -> tuple[SublayerSpec, SublayerSpec]:
        """The last layer's attention and MLP, whose kinds multi-token prediction repeats."""
        return self.spec(self.sublayers - 2), self.spec(self.sublayers - 1)

    def kind(self, sublayer: int) -> str:
        if sublayer == self.sublayers - 2 and self.last_attention:
            return self.last_attention
        if sublayer % 2 == 0:
            return self.attention[sublayer // 2 % len(self.attention)]
        return "moe" if self.moe.experts and sublayer // 2 >= self.moe.dense_layers else self.mlp

    def spec(self, sublayer: int) -> SublayerSpec:
        return self._spec_of(self.kind(sublayer))

    def _spec_of(self, kind: str) -> SublayerSpec:
        if kind in KINDS:
            return KINDS[kind](self)
        target, arguments = targets.split(self.custom[kind])
        spec = targets.target_class(f"model.custom.{kind}", target, SublayerSpec, arguments, given=1)(self, **arguments)
        spec.name = kind
        return spec

    def read_name(self, read: int) -> str:
        """The prefix of the global names of a sublayer's tensors, or of the output's."""
        if read == self.sublayers:
            return "output"
        return f"layers.{read // 2}.{'mlp' if read % 2 else 'attention'}"

    def tp_splits(self) -> dict[str, int]:
        """The keys whose values tensor parallelism must divide."""
        by_kind = {key: size for spec in self.specs for key, size in spec.tp_splits().items()}
        return {"mlp_hidden": self.mlp_hidden, "vocab_size": self.vocab_size, **by_kind, "heads": self.heads}

    def check_sharding(self, parallel: ParallelConfig) -> None:
        tp, ep = parallel.tp, parallel.ep
        for key, size in self.tp_splits().items():
            require_multiple(key, size, f"parallel.tp={tp}", tp)
        for spec in self.specs:
            spec.check_sharding(parallel)
        require(
            ep == 1 or self.moe.experts,
            f"parallel.ep={ep} spreads experts, but model.moe.experts=0. Set parallel.ep=1.",
        )
        require_multiple("moe.experts", self.moe.experts, f"parallel.ep={ep}", ep)
        sides = {"hidden": self.hidden, "head_dim": self.head_dim}
        sides |= {key: size for spec in self.specs for key, size in spec.gemm_sides().items()}
        for key, size in sides.items() if self.fp8 else ():
            ranks = tp if key in self.tp_splits() else 1
            reason = f"{FP8_ALIGNMENT}{f' x parallel.tp={tp}' if ranks > 1 else ''}, for model.fp8={self.fp8}"
            require_multiple(key, size, reason, FP8_ALIGNMENT * ranks)
