"""Parallel operations within a pass: linear layers, the loss, token dispatch and Ulysses context parallelism."""
