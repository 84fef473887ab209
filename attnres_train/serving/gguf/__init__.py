"""GGUF, the one file that llama.cpp loads: its keys, its tokenizer and its tensors."""
