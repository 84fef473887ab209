"""One module a command, whose docstring is its `--help`: a summary, what it does, and examples.

Each imports its work late, so that `--help` and bad input answer at once.
"""
