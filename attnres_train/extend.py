"""What a user's own scheme, sublayer or optimizer is built from. docs/api.md has an example of each."""

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.decoding import Decoding, Stateless
from attnres_train.model.draws import constant, normal, uniform
from attnres_train.model.shapes import COLUMN, ROW, ParameterSpec
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.sublayer import Sublayer
from attnres_train.optim.custom import Owned, UpdateRule
from attnres_train.residual.scheme import Connection, Scheme, Weight

__all__ = [
    "COLUMN", "ROW", "AuxOutputs", "Carried", "Connection", "Decoding", "DepthState", "Owned", "ParameterSpec", "Role",
    "Scheme", "Stateless", "Sublayer", "SublayerSpec", "UpdateRule", "Weight", "constant", "normal", "uniform",
]  # fmt: skip
