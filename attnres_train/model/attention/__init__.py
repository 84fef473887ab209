"""The sublayers that mix positions. Each folder is one value of `model.attention`, and its `spec.py` describes it.

Tensor parallelism splits their heads. Context parallelism (Ulysses) splits those again, for the mixing itself only,
so that each rank has whole sequences. Ranks that share a head divide its queries or its columns.
"""
