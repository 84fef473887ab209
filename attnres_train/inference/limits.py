"""How much inference takes on at a time, unless a flag says otherwise."""

BATCH = 16  # sequences
CHUNK = 16384  # prompt tokens in one pass
