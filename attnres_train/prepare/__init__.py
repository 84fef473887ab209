"""`attnres prepare`: from files to documents, to tokens, to a Megatron dataset. Start at `job.py`."""
