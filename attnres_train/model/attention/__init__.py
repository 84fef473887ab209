"""The sublayers that mix positions: GQA, MLA and KDA.

Tensor parallelism splits their heads. Context parallelism splits those again, for the mixing itself only,
so that each rank runs an ordinary causal kernel over whole sequences.
"""
