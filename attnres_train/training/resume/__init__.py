"""Gives a run its first state, and says what may differ from the checkpoint that it comes from."""
