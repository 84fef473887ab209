# Block AttnRes, in blocks of `residual.block_size` sublayers. About 8 blocks keep most of the gain.
name: block
