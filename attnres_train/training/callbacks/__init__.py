"""All that happens around a step. The trainer holds them in a list, and each decides when it is due."""
