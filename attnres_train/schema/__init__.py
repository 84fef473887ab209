"""`Config`: the components' sections put together, the rules that span them, and loading it."""
