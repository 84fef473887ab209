# Learned scalars over all earlier outputs.
name: denseformer
