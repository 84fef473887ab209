"""The speed targets of docs/performance.md."""
