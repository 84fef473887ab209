"""`kda`: Kimi Delta Attention, linear attention by the delta rule with a decay for each channel."""
