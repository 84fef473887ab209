# The baseline: a plain sum.
name: prenorm
