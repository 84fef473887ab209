"""The speed targets of CONTRIBUTING.md."""
