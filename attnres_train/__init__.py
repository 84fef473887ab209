"""Pretraining with Attention Residuals. The command line and its configuration are the interface."""
