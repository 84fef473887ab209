"""`attnres tune`: timed and checked trials of a run's own steps, and the speeds of the machines."""
