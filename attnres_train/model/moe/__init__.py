"""`moe`: the mixture of experts."""
