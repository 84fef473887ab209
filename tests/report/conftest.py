"""The fixtures of the report's tests."""

from made_up_runs import make_run, summary  # noqa: F401
