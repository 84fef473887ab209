# A plain sum, each output scaled by a scalar that starts at zero.
name: rezero
