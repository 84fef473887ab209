"""Multi-token prediction, as in DeepSeek-V3: one further layer for each further token."""
