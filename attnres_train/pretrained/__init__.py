"""Open models: finding one, and its config.json in our keys. Nothing here imports torch."""
