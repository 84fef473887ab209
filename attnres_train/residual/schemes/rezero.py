"""ReZero (Bachlechner et al., 2020): LayerScale with one scalar, which starts at zero. The pre-norms stay."""

from attnres_parallel.roles import Role
from attnres_train.model.draws import constant
from attnres_train.residual.scheme import Weight
from attnres_train.residual.schemes.layerscale import LayerScale


class ReZero(LayerScale):
    """One stream, to which each sublayer at first adds nothing."""

    def scale(self) -> Weight:
        return Weight((1,), Role.SMALL, constant(0.0))
