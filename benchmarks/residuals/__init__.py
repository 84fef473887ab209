"""The experiment of docs/results.md."""
