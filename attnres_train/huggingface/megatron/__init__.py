"""Presents a checkpoint of Megatron-LM as a Hugging Face folder, without importing Megatron."""
