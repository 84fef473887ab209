"""Prepared token files: reading and mixing them, in a reproducible order."""
