"""Checks that a layout gives the numbers of one process."""
