"""The model's code as `export` copies it into a folder. It may import only torch, transformers and its siblings."""
