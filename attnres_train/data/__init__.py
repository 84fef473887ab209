"""Prepared token files: writing them, and reading them in a reproducible order."""
