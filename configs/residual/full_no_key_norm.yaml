# The sources are their own keys, without a norm.
name: full
key_norm: false
