"""Describes one depth of multi-token prediction, apart from the two sublayers that it repeats."""

from dataclasses import replace

from attnres_train.model.architecture import Architecture
from attnres_train.model.shapes import ParameterSpec, gain

PREFIX = "mtp."  # of its tensors' names


def predictor_parameters(model: Architecture) -> dict[str, ParameterSpec]:
    norms = ("hidden_norm", "embedding_norm", "attention.norm", "mlp.norm", "norm")
    projection = ParameterSpec({"projection": (model.hidden, 2 * model.hidden)})
    gains = {name.replace(".", "_"): gain(name, model.hidden) for name in norms}
    return {"projection": projection} | gains | {"norm": replace(gains["norm"], feeds="head")}


def is_predictors(tensor: str) -> bool:
    """Whether a tensor such as `weight/mtp.0.norm` belongs to a predictor. Only training uses those."""
    return tensor.partition("/")[2].startswith(PREFIX)
