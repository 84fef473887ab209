"""Steps on two nodes that a throttled link joins."""
