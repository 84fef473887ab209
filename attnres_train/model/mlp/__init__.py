"""`dense`: the SwiGLU feed-forward network."""
