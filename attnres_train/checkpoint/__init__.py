"""Checkpoints: safetensors files and a JSON manifest, keyed by global names. See docs/launching.md."""
