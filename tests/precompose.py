"""Hydra takes half a second to merge the shipped groups. The tests and their ranks do that once for each choice."""

from copy import deepcopy

from attnres_train.config import compose
from attnres_train.loading import load_config

_merge_groups, _trees = compose._merge_groups, {}


def _remembered(layering, search, own, choices, base):
    if own or base or search != [compose.SHIPPED]:
        return _merge_groups(layering, search, own, choices, base)
    key = tuple(choices.items())
    if key not in _trees:
        _trees[key] = _merge_groups(layering, search, own, choices, base)
    return deepcopy(_trees[key])


compose._merge_groups = _remembered
for words in ([], ["optim=adamw"], ["residual=prenorm"], ["residual=full"]):
    load_config(words)
