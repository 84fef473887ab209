# Each of 16 groups of channels has its own depth weights.
name: block
heads: 16
