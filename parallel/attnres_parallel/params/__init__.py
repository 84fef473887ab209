"""Parameters: how each is sharded, their flat buffers, gradient reduction and the ZeRO-1 optimizer shards."""
