"""Counts the work of a step at full size, without a GPU."""
