"""The decoder, built one pipeline stage at a time."""
