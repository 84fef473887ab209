"""`attnres study`: whether AttnRes pays for a large run, from a ladder of its smaller copies."""
