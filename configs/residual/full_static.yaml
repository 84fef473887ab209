# Input-independent mixing: no query or key, just learned logits.
name: full
query: none
