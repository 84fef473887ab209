"""The model's code as `export` copies it into a folder. It may import only its engine's libraries and its siblings."""
