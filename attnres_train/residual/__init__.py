"""Residual schemes: how the outputs of sublayers become the inputs of later ones."""
