"""Grouped products in Triton, for what torch's cannot do: gather rows, apply SwiGLU, and add to float32."""
