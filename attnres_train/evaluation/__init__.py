"""Measuring a trained model: its loss on prepared data, and benchmarks through lm-evaluation-harness."""
