paths: [] # prefixes of Megatron .bin/.idx pairs, as `attnres prepare` writes them
val_paths: [] # without any, the end of each training file is held out
