"""`mla`: multi-head latent attention (DeepSeek-V2), whose keys and values come from one narrow latent."""
