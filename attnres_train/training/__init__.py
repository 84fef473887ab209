"""Training: the loop, one rank's engine, and starting, resuming and stopping a run. Start at `trainer.py`."""
