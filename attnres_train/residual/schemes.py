"""The class behind each value of `residual.name`."""

from attnres_train.residual.attnres import AttnRes
from attnres_train.residual.prenorm import PreNorm
from attnres_train.residual.scheme import Scheme

SCHEMES: dict[str, type[Scheme]] = {"block": AttnRes, "full": AttnRes, "prenorm": PreNorm}
