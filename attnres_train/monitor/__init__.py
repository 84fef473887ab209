"""Where a run reports: the console, its folder and W&B. Only the first rank does."""
