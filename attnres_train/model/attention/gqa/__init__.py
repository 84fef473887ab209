"""`gqa`: grouped-query attention with rotary positions."""
