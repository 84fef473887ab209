"""Pretraining with Attention Residuals. The command line and its configuration are the interface."""

__version__ = "0.2.0"
