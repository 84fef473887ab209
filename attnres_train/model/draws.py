"""The initial values that a residual scheme gives its weights, under the import path that schemes rely on."""

from attnres_parallel.params.draws import Draw, constant, normal, uniform

__all__ = ["Draw", "constant", "normal", "uniform"]
