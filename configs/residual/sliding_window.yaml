# The embedding and the last 8 outputs.
name: full
window: 8
