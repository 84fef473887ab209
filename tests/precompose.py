"""Hydra takes half a second to merge the shipped groups. The server that forks the ranks does that once for them."""

from copy import deepcopy

from attnres_train.config import compose

_compose, _trees = compose._compose, {}


def _remembered(search, own, choices):
    if own or search[1:] != [compose.SHIPPED]:
        return _compose(search, own, choices)
    key = tuple(choices.items())
    if key not in _trees:
        _trees[key] = _compose(search, own, choices)
    return deepcopy(_trees[key])


compose._compose = _remembered
for words in ([], ["optim=adamw"], ["residual=prenorm"], ["residual=full"]):
    compose.load_config(words)
