"""One file for each value of `residual.name`. Shapes: T tokens, H hidden."""
