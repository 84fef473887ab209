"""Hugging Face's format: finding a model, reading its config.json and its tensors, and exporting a checkpoint.

A configuration is loaded before torch is, so `auto.py` and what it imports do without torch.
"""
