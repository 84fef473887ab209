"""The engines that serve a trained model: what each can compute, and what `export` writes for it.

`plan` asks before any weights exist, so only `export.py` and `gguf/` need torch.
"""
