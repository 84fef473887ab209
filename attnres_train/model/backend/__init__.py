"""Where linear layers, the experts' products and softmax attention come from: torch, or Transformer Engine."""
