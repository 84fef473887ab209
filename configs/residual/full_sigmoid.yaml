# A sigmoid in place of the softmax.
name: full
weighting: sigmoid
