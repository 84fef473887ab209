# The sources are their own keys, without a norm.
name: block
key_norm: false
