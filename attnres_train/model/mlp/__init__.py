"""`dense`: the gated feed-forward network."""
