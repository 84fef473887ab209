"""How a model is spread over ranks: groups, sharding, gradient reduction and the pipeline."""
