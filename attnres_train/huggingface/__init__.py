"""Hugging Face folders: writing one from a checkpoint, and starting a run from one. See docs/open-models.md."""
