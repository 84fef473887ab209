# Set `paths` to the prefixes of Megatron .bin/.idx pairs, as `attnres prepare` writes them.
val_fraction: 0.01 # without `val_paths`, this share of each source is held out
